// Whether a thread that has nothing to do should yield its core. Among threads that all poll and
// yield, a yield is the cheapest way to take turns: nobody has to be woken. But a yield to a thread
// that does not yield back loses a whole time slice. Only trying tells the two apart, so each long
// yield bans yielding for a while, and for longer each time that it happens again.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace urnic::abi {

class YieldBan {
 public:
  using Time = std::chrono::nanoseconds;

  static constexpr Time kLongYield = std::chrono::microseconds(500);

  /// For each time that the thread could yield. A ban runs down only while the thread keeps asking,
  /// so one that is seldom busy does not lose a time slice each time that it is.
  [[nodiscard]] bool is_in_force(Time now) {
    left_ = std::max(left_ - std::min(now - last_asked_, kLongestStep), Time{});
    last_asked_ = now;
    return left_ > Time{};
  }

  void note_yield(Time length) {
    if (length < kLongYield) {
      time_in_short_yields_ += length;
      if (length >= kShortestTurn) ++turns_;
      return;
    }
    const Time loss = std::min(length, kLongestSlice);
    // Beside a busy thread, yields may return at once for about as long as that thread then runs.
    const bool has_paid = turns_ * kGainOfTurn >= loss || time_in_short_yields_ > kGrowth * loss;
    factor_ = has_paid ? 1 : std::clamp(factor_ * kGrowth, 1, kLargestFactor);
    left_ = loss * factor_;
    time_in_short_yields_ = {};
    turns_ = 0;
  }

 private:
  /// In a yield that takes this long, another thread has had a turn.
  static constexpr Time kShortestTurn = std::chrono::microseconds(3);
  /// A yield that took longer was held up by more than one rival, or by a debugger.
  static constexpr Time kLongestSlice = std::chrono::milliseconds(5);
  static constexpr Time kLongestStep = std::chrono::microseconds(100);
  /// The least that such a turn saves, compared with sleeping and being woken.
  static constexpr Time kGainOfTurn = std::chrono::microseconds(1);
  static constexpr int kGrowth = 4;
  static constexpr int kLargestFactor = 32;

  Time left_{};
  Time last_asked_{};
  int factor_ = 0;  ///< the last ban over the loss that caused it

  // Since the last long yield.
  Time time_in_short_yields_{};
  int64_t turns_ = 0;
};

}  // namespace urnic::abi
