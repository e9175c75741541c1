// Memory that is reached by copying, where a copy may fail.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <span>

namespace urnic::transport {

enum class Direction : uint8_t { kFromProgram, kToProgram };

/// Whether other cores see the stores of two copies in the order in which they were made, and an
/// unaligned word all at once. Otherwise that takes barriers, and aligned words.
#ifdef __x86_64__
inline constexpr bool kCopiesLandInOrder = true;
#else
inline constexpr bool kCopiesLandInOrder = false;
#endif

/// One program's memory.
class AddressSpace {
 public:
  virtual ~AddressSpace() = default;
  /// Copies in order, one `local` range after another, and returns how many bytes were copied
  /// before the first that could not be. Neither list is longer than IOV_MAX, and each `program`
  /// range is made up of whole `local` ranges. What it writes to each `program` range lands after
  /// the earlier ranges, and after this thread's earlier accesses.
  virtual size_t copy(Direction direction, std::span<const iovec> local,
                      std::span<const iovec> program) = 0;
  /// Whether the program is no more. It is asked only after a copy has failed.
  [[nodiscard]] virtual bool has_ended() const { return false; }

  bool copy_word(Direction direction, uint64_t address, uint64_t& word) {
    const iovec local{&word, sizeof(word)};
    const iovec program{reinterpret_cast<void*>(address), sizeof(word)};
    return copy(direction, {&local, 1}, {&program, 1}) == sizeof(word);
  }
};

}  // namespace urnic::transport
