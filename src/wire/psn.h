// The transport's two 24-bit numbers: packet sequence numbers, which wrap, and queue pair numbers.
#pragma once

#include <compare>
#include <cstdint>

namespace urnic::wire {

inline constexpr uint32_t kMask24 = 0xffffff;

/// A packet sequence number. The 2^23 values behind a PSN are less than it, the others greater.
class Psn {
 public:
  static constexpr uint32_t kHalfRange = 1U << 23;

  constexpr Psn() = default;
  constexpr explicit Psn(uint32_t value) : value_(value & kMask24) {}

  [[nodiscard]] constexpr uint32_t value() const { return value_; }
  /// How many steps forward lead from `earlier` to this PSN: 0 to 2^24 - 1.
  [[nodiscard]] constexpr uint32_t since(Psn earlier) const {
    return (value_ - earlier.value_) & kMask24;
  }

  constexpr Psn operator+(uint32_t steps) const { return Psn(value_ + steps); }
  constexpr Psn operator-(uint32_t steps) const { return Psn(value_ - steps); }
  constexpr Psn& operator+=(uint32_t steps) { return *this = *this + steps; }

  constexpr bool operator==(const Psn&) const = default;
  constexpr std::strong_ordering operator<=>(Psn other) const {
    return static_cast<int32_t>(since(other) << 8) <=> 0;
  }

 private:
  uint32_t value_ = 0;
};

enum class Qpn : uint32_t {};

constexpr uint32_t value_of(Qpn qpn) { return static_cast<uint32_t>(qpn); }

inline constexpr Qpn kMulticastQpn{kMask24};

}  // namespace urnic::wire
