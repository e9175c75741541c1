// Whether an lcore that otherwise sleeps at once should poll a little after it has ended a nap. The
// program often answers within microseconds, and then neither side pays for waking the lcore. But
// a program that shares the lcore's core cannot answer until the lcore sleeps, so watches that see
// no answer become rare.
#pragma once

#include <utility>

#include "dataplane/lcore/task.h"

namespace urnic::dataplane {

class ReplyWatch {
 public:
  void note_nap_ended(Time now) {
    if (misses_ < kMostMisses || ++skipped_ % kRetryInterval == 0) until_ = now + kLength;
  }
  void note_post() {
    if (until_ != Time{}) misses_ = 0;
  }

  /// For a pass that found nothing to do.
  [[nodiscard]] bool goes_on(Time now) {
    if (now < until_) return true;
    if (std::exchange(until_, {}) != Time{}) ++misses_;
    return false;
  }

 private:
  static constexpr Time kLength = std::chrono::microseconds(40);
  static constexpr unsigned kMostMisses = 4;
  static constexpr unsigned kRetryInterval = 16;

  Time until_{};
  unsigned misses_ = 0;  ///< watches that have run out since one saw a post
  unsigned skipped_ = 0;
};

}  // namespace urnic::dataplane
