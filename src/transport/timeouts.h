// Time as the transport sees it: always an argument, never read from a clock.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace urnic::transport {

/// Since any fixed moment.
using Time = std::chrono::nanoseconds;

inline constexpr Time kNever = Time::max();

/// A shorter timeout than this code's 4 ms would fire whenever a software peer loses its core.
inline constexpr uint8_t kShortestAckTimeoutCode = 10;

/// For codes 1 to 31. Code 0 turns the timer off.
constexpr Time ack_timeout(uint8_t code) {
  return Time(int64_t{4096} << std::max(code, kShortestAckTimeoutCode));
}

/// From code 2 on, the delays run 2, 3, 4, 6, 8, 12... tens of microseconds. Code 0 stands for 32.
constexpr Time rnr_delay(uint8_t code) {
  constexpr Time kUnit = std::chrono::microseconds(10);
  if (code == 1) return kUnit;
  const unsigned step = code == 0 ? 32 : code;
  return kUnit * ((2 + step % 2) << (step / 2 - 1));
}

}  // namespace urnic::transport
