// CRC-32 by AArch64's own instructions, for the processors that have those but not PMULL.

#include <arm_acle.h>

#include <cstring>

#include "wire/crc32_kernel.h"

namespace urnic::wire {

uint32_t crc32_by_instructions(uint32_t crc, const uint8_t* source, size_t length,
                               const CrcMask& mask, uint8_t* destination, const uint8_t* /*next*/) {
  size_t done = 0;
  const auto take = [&]<typename Word>(Word word) {
    std::memcpy(&word, source + done, sizeof(word));
    if (destination != nullptr) std::memcpy(destination + done, &word, sizeof(word));
    Word ones = 0;
    if (done < kCrcBlockBytes) std::memcpy(&ones, mask.bytes + done, sizeof(ones));
    done += sizeof(word);
    return static_cast<Word>(word | ones);
  };
  crc = ~crc;
  while (length - done >= sizeof(uint64_t)) crc = __crc32d(crc, take(uint64_t{}));
  while (done < length) crc = __crc32b(crc, take(uint8_t{}));
  return ~crc;
}

}  // namespace urnic::wire
