// The checker's copy of a receive's, a READ's or an atomic's buffer. The shim fills it with the
// buffer's bytes at the post, and the daemon writes to it whatever it places. It therefore holds
// what the buffer must hold, and any difference is somebody else's write.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>

namespace urnic::abi {

/// The bytes follow, in the order of the request's scatter list.
struct alignas(64) ShadowHeader {
  // The program writes these.

  /// While this is set, the daemon writes only the shadow, and the shim copies the bytes to the
  /// buffer. The shim clears it and then reads `placed`; the daemon writes `placed` and then reads
  /// this again. All four are sequentially consistent, so at least one of them makes each copy.
  std::atomic<uint32_t> is_diverted;

  // The daemon writes these.

  std::atomic<uint32_t> placed;  ///< the end of the last bytes that it wrote to the shadow
  /// How many bytes of the buffer differed from the shadow as the daemon came to overwrite them.
  uint32_t changed_bytes;
  uint32_t first_changed;  ///< the offset of the first of those
  uint8_t expected_byte;
  uint8_t found_byte;
  /// For a receive that a WRITE with immediate data has used: the registered address of the WRITE's
  /// first byte.
  uint64_t written_address;
};

/// Where a shadow is, in units of its header's size. 0 is no shadow. A receive entry has it in its
/// header, and a READ or an atomic has it as its operand.
using ShadowPosition = uint32_t;

/// A context's shadows are in segments, each twice as large as the one before. A segment's first
/// position is equal to its size.
inline constexpr uint32_t kFirstShadowSegmentBits = 14;
inline constexpr uint32_t kShadowSegments = 32 - kFirstShadowSegmentBits;

constexpr ShadowPosition first_position_of(uint32_t segment) {
  return 1U << (kFirstShadowSegmentBits + segment);
}
constexpr uint64_t shadow_segment_bytes(uint32_t segment) {
  return uint64_t{first_position_of(segment)} * sizeof(ShadowHeader);
}
/// It is kShadowSegments or more if the position is before the first segment.
constexpr uint32_t segment_of_shadow(ShadowPosition position) {
  return static_cast<uint32_t>(std::bit_width(position)) - 1 - kFirstShadowSegmentBits;
}

}  // namespace urnic::abi
