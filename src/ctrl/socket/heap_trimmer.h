// Decides when the daemon gives its free heap back to the system. free() does so only at the top of
// a heap, so one small object can keep all that a departed program used.
#pragma once

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <optional>

namespace urnic::ctrl {

/// For one thread. A trim walks every arena, so all the connections that end together share one.
/// Some objects outlast their program, such as CM connections that are closing, so more trims
/// follow at doubling intervals. Then they stop, and an idle daemon sleeps.
class HeapTrimmer {
 public:
  void note_departure() {
    delay_ = kFirstDelay;
    due_ = std::min(due_.value_or(Clock::time_point::max()), Clock::now() + delay_);
  }

  /// How long poll() may wait before trim_if_due() has work.
  [[nodiscard]] int timeout_ms() const {
    if (!due_) return -1;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(*due_ - Clock::now());
    return std::max(0, static_cast<int>(left.count()));
  }

  void trim_if_due() {
    if (!due_ || Clock::now() < *due_) return;
    ::malloc_trim(0);
    delay_ *= 2;
    due_ = delay_ <= kLastDelay ? std::optional(Clock::now() + delay_) : std::nullopt;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kFirstDelay{500};
  static constexpr std::chrono::seconds kLastDelay{64};

  std::optional<Clock::time_point> due_;
  std::chrono::milliseconds delay_ = kFirstDelay;
};

}  // namespace urnic::ctrl
