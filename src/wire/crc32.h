// CRC-32 as Ethernet and zlib have it, by the widest carry-less multiply that the processor has.
// Without one, it is by AArch64's CRC32 instructions, or else by portable code.
#pragma once

#include <string_view>
#include <vector>

#include "wire/bytes.h"
#include "wire/crc32_kernel.h"

namespace urnic::wire {

struct CrcMethod {
  std::string_view name;
  CrcKernel* run;
};

/// Those that this processor can run. The first is the one in use, and the last is portable.
std::vector<CrcMethod> crc_methods();

// These continue from `crc`, which is 0 at the start. `next` is as for a CrcKernel.

/// The bits of `mask` count as ones. It has none beyond the end of `bytes`.
uint32_t masked_crc32(uint32_t crc, Bytes bytes, const CrcMask& mask, const uint8_t* next);
/// Reads each byte once, so the result is that of the copy even if the source is changing.
uint32_t copy_and_crc32(uint32_t crc, uint8_t* destination, Bytes source, const uint8_t* next);

}  // namespace urnic::wire
