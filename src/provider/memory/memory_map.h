// What the kernel says is mapped in this process. The program can change that at any time without
// the shim's knowledge, so it is asked afresh before pages are touched.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "provider/memory/range_counts.h"

namespace urnic::provider {

/// The name of the memfd that pages move to.
inline constexpr std::string_view kPageFileName = "urnic-pages";

/// One line of /proc/self/maps.
struct Area {
  enum class Backing : uint8_t { kAnonymous, kPageFile, kOther };

  [[nodiscard]] Range offsets() const { return {offset, offset + range.length()}; }
  /// The part at those addresses.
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
};

/// The areas that overlap `range`, whole and in order. Nothing if /proc cannot be read.
std::optional<std::vector<Area>> areas_in(Range range);
std::optional<std::vector<Area>> all_areas();

}  // namespace urnic::provider
