// One of the things that an lcore does in each pass.
#pragma once

#include <chrono>

#include "transport/timeouts.h"

namespace urnic::dataplane {

using Time = transport::Time;

inline Time read_clock() { return std::chrono::steady_clock::now().time_since_epoch(); }

/// Nothing announces that a full queue has room again, so a task that waits for it looks this
/// often.
inline constexpr Time kFullQueueRetry = std::chrono::microseconds(50);

class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  /// False if there was nothing to do.
  virtual bool poll(Time now) = 0;
  /// When poll() must next be called, unless something wakes the lcore first.
  [[nodiscard]] virtual Time next_deadline(Time now) const = 0;
};

}  // namespace urnic::dataplane
