// CRC-32 by folding. It is compiled once for each width of vector, which URNIC_VECTOR_BITS gives,
// and defines the function that URNIC_KERNEL names.
//
// The message is a polynomial over GF(2) whose first bit is its highest term. Multiplying a block
// by x^n mod P moves it n bits down the message without changing the remainder, so blocks are
// folded onto later ones until one is left. What remains after the whole blocks is padded with
// zeros, and the final multiplication divides those out again.

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include <cstring>

#include "wire/crc32_kernel.h"

namespace urnic::wire {
namespace {

constexpr int kBlockBits = 8 * kCrcBlockBytes;
constexpr size_t kVectorBytes = URNIC_VECTOR_BITS / 8;
constexpr size_t kVectorsInBlock = kCrcBlockBytes / kVectorBytes;
/// Four vectors at once hide the latency of the multiply.
constexpr size_t kWays = 4 / kVectorsInBlock;

// Polynomials are bit-reversed: in 32 bits, x^0 is the top one.
constexpr uint32_t kPolynomial = 0xedb88320;
constexpr uint32_t kOne = 1U << 31;

/// `value` times x^`power`, mod P. The power may be negative.
constexpr uint32_t shifted(uint32_t value, int power) {
  for (; power > 0; --power) value = value >> 1 ^ ((value & 1) != 0 ? kPolynomial : 0);
  for (; power < 0; ++power)
    value = (value & kOne) != 0 ? (value ^ kPolynomial) << 1 | 1 : value << 1;
  return value;
}

/// A factor for each 64-bit word of a block.
struct alignas(kCrcBlockBytes) Factors {
  uint64_t words[kCrcBlockBytes / 8];
};

/// The product of two reversed words comes out multiplied by x, so each factor has one less.
constexpr uint64_t factor(int power) { return uint64_t{shifted(kOne, power - 1)} << 32; }

constexpr Factors factors_to_advance(int bits) {
  Factors factors{};
  for (int word = 0; word < 8; ++word)
    factors.words[word] = factor(bits + (word % 2 == 0 ? 64 : 0));
  return factors;
}

/// The factors that move each word of a block to the CRC's position. The index is how many bytes
/// short of two blocks the message ends, counted from the start of the block.
struct Endings {
  Factors by_shortfall[2 * kCrcBlockBytes + 1];
};

constexpr Endings kEndings = [] {
  Endings endings{};
  for (int word = 0; word < 8; ++word) {
    uint64_t value = factor(kBlockBits + 64 * (7 - word) + 32);
    for (Factors& factors : endings.by_shortfall) {
      factors.words[word] = value;
      value = uint64_t{shifted(value >> 32, -8)} << 32;
    }
  }
  return endings;
}();

// A lane is 128 bits of a vector. times() multiplies its lower word.
#ifdef __x86_64__
using Lane = __m128i;
Lane times(Lane value, uint64_t by) {
  return _mm_clmulepi64_si128(value, _mm_cvtsi64_si128(static_cast<int64_t>(by)), 0x00);
}
Lane upper_word(Lane value) { return _mm_srli_si128(value, 8); }
/// No clearing with the widest vectors, where every load of a cleared byte would cross a cache
/// line.
constexpr bool kClears = kVectorsInBlock > 1;
#else
using Lane = int64x2_t;
Lane times(Lane value, uint64_t by) { return vreinterpretq_s64_p128(vmull_p64(value[0], by)); }
Lane upper_word(Lane value) { return Lane{value[1], 0}; }
/// Clearing pays only where a multiply costs several loads.
constexpr bool kClears = false;
#endif

// sum_of_products() multiplies each word by its factor, and adds the two products in each 128 bits.
#ifdef __aarch64__
using Vector = Lane;
Vector sum_of_products(Vector a, Vector b) {
  const poly128_t upper = vmull_high_p64(vreinterpretq_p64_s64(a), vreinterpretq_p64_s64(b));
  return times(a, b[0]) ^ vreinterpretq_s64_p128(upper);
}
Lane sum_of_lanes(Vector v) { return v; }
#elif URNIC_VECTOR_BITS == 512
using Vector = __m512i;
Vector sum_of_products(Vector a, Vector b) {
  return _mm512_clmulepi64_epi128(a, b, 0x00) ^ _mm512_clmulepi64_epi128(a, b, 0x11);
}
Lane sum_of_lanes(Vector v) {
  return __m128i{v[0], v[1]} ^ __m128i { v[2], v[3] } ^ __m128i { v[4], v[5] } ^
         __m128i { v[6], v[7] };
}
#elif URNIC_VECTOR_BITS == 256
using Vector = __m256i;
Vector sum_of_products(Vector a, Vector b) {
#ifdef __VPCLMULQDQ__
  return _mm256_clmulepi64_epi128(a, b, 0x00) ^ _mm256_clmulepi64_epi128(a, b, 0x11);
#else
  // Only the multiplies are narrow. The loads, stores and sums still take half the instructions.
  const auto in_lane = [](Lane x, Lane y) {
    return _mm_clmulepi64_si128(x, y, 0x00) ^ _mm_clmulepi64_si128(x, y, 0x11);
  };
  return _mm256_set_m128i(in_lane(_mm256_extracti128_si256(a, 1), _mm256_extracti128_si256(b, 1)),
                          in_lane(_mm256_castsi256_si128(a), _mm256_castsi256_si128(b)));
#endif
}
Lane sum_of_lanes(Vector v) { return _mm256_castsi256_si128(v) ^ _mm256_extracti128_si256(v, 1); }
#else
using Vector = __m128i;
Vector sum_of_products(Vector a, Vector b) {
  return _mm_clmulepi64_si128(a, b, 0x00) ^ _mm_clmulepi64_si128(a, b, 0x11);
}
Lane sum_of_lanes(Vector v) { return v; }
#endif

#define URNIC_EACH(index, count) \
  _Pragma("GCC unroll 4") for (size_t index = 0; (index) < (count); ++(index))

struct Block {
  Vector parts[kVectorsInBlock];
};

Vector vector_at(const void* start, size_t index) {
  Vector vector;
  std::memcpy(&vector, static_cast<const uint8_t*>(start) + index * kVectorBytes, kVectorBytes);
  return vector;
}

/// Zeros in the first `count` bytes, which is at most a block, and ones after them.
Vector ones_after(size_t count, size_t index = 0) {
  static constexpr int64_t kZerosThenOnes[] = {0,  0,  0,  0,  0,  0,  0,  0,
                                               -1, -1, -1, -1, -1, -1, -1, -1};
  return vector_at(reinterpret_cast<const uint8_t*>(kZerosThenOnes) + kCrcBlockBytes - count,
                   index);
}

/// Hands out a message block by block.
template <bool kCopies>
struct Reader {
  const uint8_t* source;
  uint8_t* destination;
  size_t left;

  Block take() {
    Block block;
    URNIC_EACH(i, kVectorsInBlock) {
      const Vector vector = block.parts[i] = vector_at(source, i);
      if constexpr (kCopies) std::memcpy(destination + i * kVectorBytes, &vector, kVectorBytes);
    }
    source += kCrcBlockBytes;
    if constexpr (kCopies) destination += kCrcBlockBytes;
    left -= kCrcBlockBytes;
    return block;
  }

  /// Less than a block must remain. `left` stays as it is.
  [[nodiscard]] Block take_rest() const {
    Block block{};
#if URNIC_VECTOR_BITS == 512
    const __mmask64 present = (uint64_t{1} << left) - 1;
    block.parts[0] = _mm512_maskz_loadu_epi8(present, source);
    if constexpr (kCopies) _mm512_mask_storeu_epi8(destination, present, block.parts[0]);
#else
    std::memcpy(&block, source, left);
    if constexpr (kCopies) std::memcpy(destination, &block, left);
#endif
    return block;
  }

  /// The rest at the end of a block of zeros, by a load that overlaps the block taken before it.
  [[nodiscard]] Block reread_end() const {
    Block block;
    URNIC_EACH(i, kVectorsInBlock) {
      block.parts[i] =
          vector_at(source + left - kCrcBlockBytes, i) & ones_after(kCrcBlockBytes - left, i);
    }
    return block;
  }
};

template <size_t kBlocks>
Block folded_onto(const Block& earlier, Block later) {
  static constexpr Factors kFactors = factors_to_advance(kBlocks * kBlockBits);
  URNIC_EACH(i, kVectorsInBlock) {
    later.parts[i] ^= sum_of_products(earlier.parts[i], vector_at(&kFactors, 0));
  }
  return later;
}

/// Folds consecutive blocks onto the last of them.
Block merged(const Block (&ways)[kWays]) {
  Block sum = ways[0];
  URNIC_EACH(i, kWays - 1) sum = folded_onto<1>(sum, ways[i + 1]);
  return sum;
}

// P divides 1 plus the sum of x^(-8d) over these distances d, so a byte can be cleared by adding it
// to the four that lie so far after it. That takes only loads, which run beside the multiplies.
// Of all such sets of four, this one clears the most of 4 KiB without landing on a cleared byte.
constexpr int kDistances[] = {1850, 2118, 2198, 2246};
constexpr size_t kClearedBlocks = 27;
constexpr size_t kCarryBlocks = 36;
constexpr int kClearedBytes = kClearedBlocks * kCrcBlockBytes;
static_assert(kClearedBytes <= kDistances[0] && kDistances[3] <= kCarryBlocks * kCrcBlockBytes);

/// What the cleared bytes add to the vector that is `position` bytes from their start. It reads up
/// to a vector to either side of them.
Vector carry_at(const uint8_t* cleared, int position) {
  constexpr int kWidth = kVectorBytes;
  Vector sum{};
  URNIC_EACH(i, 4) {
    const int start = position - kDistances[i];
    if (start <= -kWidth || start >= kClearedBytes) continue;
    Vector part = vector_at(cleared + start, 0);
    if (start < 0) part &= ones_after(-start);
    if (start > kClearedBytes - kWidth) part &= ~ones_after(kClearedBytes - start);
    sum ^= part;
  }
  return sum;
}

/// Folds `sum`, the block last taken, over the cleared blocks and the blocks to which they are
/// added.
template <bool kCopies>
Block folded_by_clearing(const Block& sum, Reader<kCopies>& reader, const uint8_t* next) {
  // The source may change, so it is the copy that is read again.
  const uint8_t* cleared = kCopies ? reader.destination : reader.source;
#pragma GCC unroll 27
  for (size_t index = 0; index < kClearedBlocks; ++index) reader.take();
  Block ways[kWays];
#pragma GCC unroll 36
  for (size_t index = 0; index < kCarryBlocks; ++index) {
    __builtin_prefetch(next + index * kCrcBlockBytes);
    if (index <= kClearedBlocks) __builtin_prefetch(next + (kCarryBlocks + index) * kCrcBlockBytes);
    Block block = reader.take();
    URNIC_EACH(i, kVectorsInBlock) {
      const size_t position = (kClearedBlocks + index) * kCrcBlockBytes + i * kVectorBytes;
      block.parts[i] ^= carry_at(cleared, static_cast<int>(position));
    }
    if (index == 0) block = folded_onto<kClearedBlocks + 1>(sum, block);
    Block& way = ways[index % kWays];
    way = index < kWays ? block : folded_onto<kWays>(way, block);
    // Without this barrier, the compiler gathers the multiplies at the end, where nothing overlaps
    // them.
    URNIC_EACH(i, kVectorsInBlock) asm volatile("" : "+x"(way.parts[i]) : : "memory");
  }
  return merged(ways);
}

/// The block's share of the CRC, if the message ends `length` bytes from its start.
Vector share_of(const Block& block, size_t length) {
  const Factors& factors = kEndings.by_shortfall[2 * kCrcBlockBytes - length];
  Vector sum{};
  URNIC_EACH(i, kVectorsInBlock) sum ^= sum_of_products(block.parts[i], vector_at(&factors, i));
  return sum;
}

/// The sum of the shares, mod P.
uint32_t remainder_of(Vector sum) {
  constexpr uint64_t kToUpperWord = factor(64);
  constexpr uint64_t kQuotientFactor = 0x1f7011641;  // x^64 / P, for Barrett's reduction
  constexpr uint64_t kWholePolynomial = uint64_t{kPolynomial} << 1 | 1;
  const Lane low_32{UINT32_MAX};
  const Lane bits_96 = sum_of_lanes(sum);
  const Lane bits_64 = upper_word(bits_96 ^ times(bits_96, kToUpperWord));
  const Lane quotient = times(bits_64 & low_32, kQuotientFactor) & low_32;
  return (bits_64 ^ times(quotient, kWholePolynomial))[0] >> 32;
}

template <bool kCopies>
uint32_t fold(uint32_t crc, Reader<kCopies> reader, const CrcMask& mask, const uint8_t* next) {
  const bool is_short = reader.left < kCrcBlockBytes;
  Block sum = is_short ? reader.take_rest() : reader.take();
  URNIC_EACH(i, kVectorsInBlock) sum.parts[i] |= vector_at(&mask, i);
  sum.parts[0] ^= Vector{~crc};
  if (is_short) return ~remainder_of(share_of(sum, reader.left));

  if (kClears && reader.left >= (kClearedBlocks + kCarryBlocks) * kCrcBlockBytes) {
    sum = folded_by_clearing(sum, reader, next);
  }
  if (reader.left >= (2 * kWays - 1) * kCrcBlockBytes) {
    Block ways[kWays];
    URNIC_EACH(i, kWays) ways[i] = i == 0 ? sum : reader.take();
    for (; reader.left >= kWays * kCrcBlockBytes; next += kWays * kCrcBlockBytes) {
      URNIC_EACH(i, kWays) {
        __builtin_prefetch(next + i * kCrcBlockBytes);
        ways[i] = folded_onto<kWays>(ways[i], reader.take());
      }
    }
    sum = merged(ways);
  }
  while (reader.left >= kCrcBlockBytes) sum = folded_onto<1>(sum, reader.take());
  const Vector share = share_of(sum, kCrcBlockBytes + reader.left);
  if (reader.left == 0) return ~remainder_of(share);
  return ~remainder_of(share ^ (kCopies ? share_of(reader.take_rest(), reader.left)
                                        : share_of(reader.reread_end(), kCrcBlockBytes)));
}

}  // namespace

[[gnu::flatten]] uint32_t URNIC_KERNEL(uint32_t crc, const uint8_t* source, size_t length,
                                       const CrcMask& mask, uint8_t* destination,
                                       const uint8_t* next) {
  if (length == 0) return crc;
  if (next == nullptr) next = source;
  return destination != nullptr ? fold<true>(crc, {source, destination, length}, mask, next)
                                : fold<false>(crc, {source, nullptr, length}, mask, next);
}

}  // namespace urnic::wire
