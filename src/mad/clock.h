// Timers on a clock that moves only when its owner advances it.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <utility>

namespace urnic::mad {

using Time = std::chrono::nanoseconds;

/// The time that a five-bit timeout code stands for, rounded as Linux rounds it.
constexpr Time time_of(unsigned code) {
  return std::chrono::milliseconds(int64_t{1} << (code > 8 ? code - 8 : 0));
}

class Timer;

class Clock {
 public:
  [[nodiscard]] Time now() const { return now_; }
  [[nodiscard]] Time next_deadline() const {
    return timers_.empty() ? Time::max() : timers_.begin()->first;
  }
  /// Runs the timers that are due. False if there were none.
  inline bool advance(Time now);

 private:
  friend class Timer;

  Time now_{};
  std::multimap<Time, Timer*> timers_;
};

/// A timer stops when it is destroyed, and its own action may destroy it.
class Timer {
 public:
  explicit Timer(Clock& clock) : clock_(clock) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { stop(); }

  void start(Time delay, std::function<void()> action) {
    stop();
    action_ = std::move(action);
    position_ = clock_.timers_.emplace(clock_.now_ + delay, this);
  }
  void stop() {
    if (position_) clock_.timers_.erase(*position_);
    position_.reset();
  }

 private:
  friend class Clock;

  Clock& clock_;
  std::optional<std::multimap<Time, Timer*>::iterator> position_;
  std::function<void()> action_;
};

bool Clock::advance(Time now) {
  now_ = now;
  const bool any = next_deadline() <= now;
  while (next_deadline() <= now) {
    Timer& timer = *timers_.begin()->second;
    timer.stop();
    std::exchange(timer.action_, {})();
  }
  return any;
}

}  // namespace urnic::mad
