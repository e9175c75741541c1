// How fabric time stands to the wall clock. It follows the wall clock, and when the lcore cannot
// keep up it falls behind for good, so that it never runs faster to make up for that.
#pragma once

#include <atomic>

#include "dataplane/lcore/task.h"

namespace urnic::dataplane {

/// The model's time counts from the fabric's start. The NICs' clock counts from where the wall
/// clock does. Only read_nic_clock() is for other threads than the fabric's lcore.
class FabricClock {
 public:
  [[nodiscard]] Time lag() const { return lag_.load(std::memory_order_relaxed); }

  /// How far the model may run.
  [[nodiscard]] Time model_time_due(Time wall) const { return wall - start_ - lag(); }
  /// The model has come only so far, and has nothing to do before `next_event`.
  void note_progress(Time wall, Time model_time, Time next_event) {
    lag_.store(std::max(lag(), wall - start_ - model_time), std::memory_order_relaxed);
    next_event_.store(next_event, std::memory_order_relaxed);
  }

  [[nodiscard]] Time to_nic_time(Time model_time) const { return shifted(model_time, start_); }
  [[nodiscard]] Time to_model_time(Time nic_time) const { return shifted(nic_time, -start_); }
  [[nodiscard]] Time to_wall_time(Time nic_time) const { return shifted(nic_time, lag()); }

  /// It does not pass an event that the lcore has yet to run.
  [[nodiscard]] Time read_nic_clock() const {
    return to_nic_time(
        std::min(model_time_due(read_clock()), next_event_.load(std::memory_order_relaxed)));
  }

 private:
  static Time shifted(Time time, Time by) { return time == transport::kNever ? time : time + by; }

  Time start_ = read_clock();
  std::atomic<Time> lag_{};
  std::atomic<Time> next_event_ = transport::kNever;
};

}  // namespace urnic::dataplane
