// Byte ranges and big-endian integers: the two things every header is made of.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace urnic::wire {

using Bytes = std::span<const uint8_t>;
using MutableBytes = std::span<uint8_t>;

/// An unsigned integer of `Size` bytes in network order, with no alignment requirement.
template <typename Value, size_t Size = sizeof(Value)>
class BigEndian {
 public:
  BigEndian() = default;
  explicit BigEndian(Value value) { set(value); }

  [[nodiscard]] Value get() const {
    Value value = 0;
    if constexpr (kUnused == 0) {
      std::memcpy(&value, bytes_.data(), Size);
      return swapped(value);
    } else {
      // Copying part of an integer through memory would stall the load that follows.
#pragma GCC unroll 8
      for (const uint8_t byte : bytes_) value = value << 8 | byte;
      return value;
    }
  }

  void set(Value value) {
    value = swapped(value);
    std::memcpy(bytes_.data(), reinterpret_cast<const uint8_t*>(&value) + kUnused, Size);
  }

  bool operator==(const BigEndian&) const = default;

 private:
  static constexpr size_t kUnused = sizeof(Value) - Size;

  static Value swapped(Value value) {
    if constexpr (std::endian::native == std::endian::big) {
      return value;
    } else if constexpr (sizeof(Value) == 2) {
      return __builtin_bswap16(value);
    } else if constexpr (sizeof(Value) == 4) {
      return __builtin_bswap32(value);
    } else {
      return __builtin_bswap64(value);
    }
  }

  std::array<uint8_t, Size> bytes_;
};

using Be16 = BigEndian<uint16_t>;
using Be24 = BigEndian<uint32_t, 3>;
using Be32 = BigEndian<uint32_t>;
using Be64 = BigEndian<uint64_t>;

/// The header at the front of `bytes`, which then moves past it. Null if it does not fit.
template <typename Header>
const Header* take(Bytes& bytes) {
  static_assert(alignof(Header) == 1);
  if (bytes.size() < sizeof(Header)) return nullptr;
  const auto* header = reinterpret_cast<const Header*>(bytes.data());
  bytes = bytes.subspan(sizeof(Header));
  return header;
}

/// Writes `header` at `cursor`, which then moves past it. The caller has made room.
template <typename Header>
void put(uint8_t*& cursor, const Header& header) {
  static_assert(alignof(Header) == 1);
  std::memcpy(cursor, &header, sizeof(Header));
  cursor += sizeof(Header);
}

/// The same for plain bytes, which GCC 12's std::ranges::copy would move one at a time.
inline void put_bytes(uint8_t*& cursor, Bytes bytes) {
  if (!bytes.empty()) std::memcpy(cursor, bytes.data(), bytes.size());
  cursor += bytes.size();
}

template <typename Header>
Bytes bytes_of(const Header& header) {
  return {reinterpret_cast<const uint8_t*>(&header), sizeof(Header)};
}

}  // namespace urnic::wire
