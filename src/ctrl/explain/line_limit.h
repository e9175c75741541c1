// Keeps programs from flooding a log.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

namespace urnic::ctrl {

/// Lets a burst of lines through, and then one for each interval.
class LineLimit {
 public:
  using Clock = std::chrono::steady_clock;

  constexpr LineLimit(int burst, Clock::duration interval) : burst_(burst), interval_(interval) {}

  bool admit(Clock::time_point now = Clock::now()) {
    const Clock::time_point paid_until = std::max(paid_until_, now) + interval_;
    if (paid_until > now + burst_ * interval_) {
      ++withheld_;
      return false;
    }
    paid_until_ = paid_until;
    return true;
  }
  /// How many were refused since this was last asked.
  uint64_t take_withheld() { return std::exchange(withheld_, 0); }

 private:
  int burst_;
  Clock::duration interval_;
  Clock::time_point paid_until_{};
  uint64_t withheld_ = 0;
};

}  // namespace urnic::ctrl
