// What crc32.cpp shares with the files that are compiled for newer processors. It has no inline
// code, since the linker might keep their copy of it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace urnic::wire {

inline constexpr size_t kCrcBlockBytes = 64;

/// Bits to set in the first block.
struct alignas(kCrcBlockBytes) CrcMask {
  uint8_t bytes[kCrcBlockBytes];
};

/// Continues a CRC. It also copies the bytes, unmasked, unless `destination` is null. Unless `next`
/// is null, it may prefetch as many bytes from there, which costs nothing beside the multiplies.
/// `next` may be any address.
using CrcKernel = uint32_t(uint32_t crc, const uint8_t* source, size_t length, const CrcMask& mask,
                           uint8_t* destination, const uint8_t* next);

// The kernels are named for the width of their vectors, in bits. One multiplies in halves, for
// processors and virtual machines that have AVX2 but no wide carry-less multiply.
CrcKernel fold_crc32_128, fold_crc32_256_in_halves, fold_crc32_256, fold_crc32_512;
CrcKernel crc32_by_instructions;

}  // namespace urnic::wire
