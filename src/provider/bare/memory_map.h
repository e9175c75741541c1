// What the kernel says is mapped in this process. Reading it allocates nothing.
#pragma once

#include <array>
#include <string_view>

#include "provider/bare/range.h"

namespace urnic::provider {

/// The name of the memfd that pages move to.
inline constexpr std::string_view kPageFileName = "urnic-pages";

/// One line of /proc/self/maps.
struct Area {
  enum class Backing : uint8_t { kAnonymous, kStack, kHugePages, kPageFile, kOther };

  [[nodiscard]] Range offsets() const { return {offset, offset + range.length()}; }
  /// The part of the area that lies within `addresses`.
  [[nodiscard]] Area within(Range addresses) const {
    Area part = *this;
    part.range = range.within(addresses);
    part.offset += part.range.start - range.start;
    return part;
  }

  Range range;
  uint64_t offset;
  uint64_t inode;
  int protection;
  bool is_shared;
  Backing backing;
  uint32_t device_major;
  uint32_t device_minor;
  /// Valid until the next area is read, and followed by a zero. It is cut short if very long.
  std::string_view name;
};

/// Gives the areas that overlap a range, whole and in order. From Linux 6.11 on, the cost does not
/// depend on how many areas lie before the range.
class AreaReader {
 public:
  static constexpr Range kEverything{0, UINT64_MAX};

  explicit AreaReader(Range range);
  AreaReader(const AreaReader&) = delete;
  AreaReader& operator=(const AreaReader&) = delete;
  ~AreaReader();

  /// Null after the last area, or after a failure.
  const Area* next();
  /// Whether /proc could not be read, so that areas are missing.
  [[nodiscard]] bool has_failed() const { return has_failed_; }

 private:
  bool query();
  bool read_area();
  std::string_view read_line();

  Range rest_;
  long fd_;
  bool reads_text_ = false;
  bool has_failed_ = false;
  Area area_{};
  std::array<char, 512> line_{};
  std::array<char, 2048> block_;
  std::string_view unread_;  ///< of `block_`
};

}  // namespace urnic::provider
