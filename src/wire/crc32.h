// The CRC-32 of Ethernet and zlib, computed with the widest carry-less multiply that the processor
// has. The fallbacks are AArch64's CRC32 instructions, and then portable code.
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

/// The methods that this processor can run. The first is the one in use, and the last is portable.
std::vector<CrcMethod> crc_methods();

// These continue from `crc`, which is 0 at the start. `next` is as for a CrcKernel.

/// The bits that are set in `mask` count as ones. The mask must have no bit past the end of
/// `bytes`.
uint32_t masked_crc32(uint32_t crc, Bytes bytes, const CrcMask& mask, const uint8_t* next);
/// Reads each byte once, so the result is that of the copy even if the source is changing.
uint32_t copy_and_crc32(uint32_t crc, uint8_t* destination, Bytes source, const uint8_t* next);

}  // namespace urnic::wire
