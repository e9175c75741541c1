#include "wire/crc32.h"

#include <endian.h>
#include <sys/auxv.h>
#include <zlib.h>

#include <array>
#include <bit>
#include <cstring>
#include <utility>

namespace urnic::wire {
namespace {

constexpr size_t kWordBytes = sizeof(uint64_t);
constexpr size_t kRoundWords = 5;
constexpr size_t kRoundBytes = kRoundWords * kWordBytes;

/// What the words that have been cleared add to each word of the next round.
using Carries = std::array<uint64_t, kRoundWords>;

/// The polynomial divides x^300 + x^155 + x^117 + x^89 + 1, so a bit of the message can be traded
/// for four later ones. That clears all but the last words without tables (Russell's "Chorba").
template <bool kCopies>
void clear_round(Carries& carries, const uint8_t* source, uint8_t* destination) {
  constexpr unsigned kDistances[] = {300 - 155, 300 - 117, 300 - 89, 300};
#pragma GCC unroll 5
  for (size_t slot = 0; slot < kRoundWords; ++slot) {
    uint64_t word = 0;
    std::memcpy(&word, source + slot * kWordBytes, kWordBytes);
    if constexpr (kCopies) std::memcpy(destination + slot * kWordBytes, &word, kWordBytes);
    word = le64toh(word) ^ std::exchange(carries[slot], 0);
#pragma GCC unroll 4
    for (const unsigned distance : kDistances) {
      carries[(slot + distance / 64) % kRoundWords] ^= word << distance % 64;
      carries[(slot + distance / 64 + 1) % kRoundWords] ^= word >> (64 - distance % 64);
    }
  }
}

/// Each byte of the source is read once, so that the copy has the CRC even if the source changes.
template <bool kCopies>
uint32_t shifting_crc32(uint32_t crc, const uint8_t* source, size_t length, const CrcMask& mask,
                        uint8_t* destination) {
  std::array<uint64_t, 4 * kRoundWords> words{};
  const auto* bytes = reinterpret_cast<const uint8_t*>(words.data());
  size_t done = 0;
  const auto take = [&](size_t count) {
    std::memcpy(words.data(), source + done, count);
    if constexpr (kCopies) std::memcpy(destination + done, bytes, count);
    done += count;
  };

  const bool is_short = length < sizeof(words);
  take(is_short ? length : 2 * kRoundBytes);
  const auto mask_words = std::bit_cast<std::array<uint64_t, sizeof(mask) / kWordBytes>>(mask);
  for (size_t i = 0; i < mask_words.size(); ++i) words[i] |= mask_words[i];
  if (is_short) return ::crc32_z(crc, bytes, length);

  Carries carries{~crc};
  for (const size_t offset : {size_t{0}, kRoundBytes})
    clear_round<false>(carries, bytes + offset, nullptr);
  for (; length - done >= 2 * kRoundBytes; done += kRoundBytes) {
    clear_round<kCopies>(carries, source + done, kCopies ? destination + done : nullptr);
  }
  const size_t rest = length - done;
  take(rest);
#pragma GCC unroll 5
  for (size_t slot = 0; slot < kRoundWords; ++slot) words[slot] ^= htole64(carries[slot]);
  return ::crc32_z(UINT32_MAX, bytes, rest);
}

[[gnu::flatten]] uint32_t portable_crc32(uint32_t crc, const uint8_t* source, size_t length,
                                         const CrcMask& mask, uint8_t* destination,
                                         const uint8_t* /*next*/) {
  if (length == 0) return crc;
  return destination != nullptr ? shifting_crc32<true>(crc, source, length, mask, destination)
                                : shifting_crc32<false>(crc, source, length, mask, nullptr);
}

CrcKernel* best_kernel() {
  static CrcKernel* const best = crc_methods().front().run;
  return best;
}

}  // namespace

std::vector<CrcMethod> crc_methods() {
  std::vector<CrcMethod> methods;
#ifdef __x86_64__
  if (__builtin_cpu_supports("vpclmulqdq")) {
    if (__builtin_cpu_supports("avx512bw")) methods.push_back({"avx512", fold_crc32_512});
    if (__builtin_cpu_supports("avx2")) methods.push_back({"avx2", fold_crc32_256});
  }
  if (__builtin_cpu_supports("pclmul") && __builtin_cpu_supports("sse4.1")) {
    if (__builtin_cpu_supports("avx2"))
      methods.push_back({"avx2_halves", fold_crc32_256_in_halves});
    methods.push_back({"sse4", fold_crc32_128});
  }
#elif defined(__aarch64__)
  const uint64_t features = ::getauxval(AT_HWCAP);
  if ((features & HWCAP_PMULL) != 0) methods.push_back({"pmull", fold_crc32_128});
  if ((features & HWCAP_CRC32) != 0) methods.push_back({"crc32", crc32_by_instructions});
#endif
  methods.push_back({"portable", portable_crc32});
  return methods;
}

uint32_t masked_crc32(uint32_t crc, Bytes bytes, const CrcMask& mask, const uint8_t* next) {
  return best_kernel()(crc, bytes.data(), bytes.size(), mask, nullptr, next);
}

uint32_t copy_and_crc32(uint32_t crc, uint8_t* destination, Bytes source, const uint8_t* next) {
  static constexpr CrcMask kNoMask{};
  return best_kernel()(crc, source.data(), source.size(), kNoMask, destination, next);
}

}  // namespace urnic::wire
