// The deadlines of one engine's queue pairs, with at most one for each queue pair.
#pragma once

#include <boost/intrusive/set.hpp>

#include "transport/timeouts.h"

namespace urnic::transport {

class QueuePair;

class Timers {
 public:
  /// It must be cancelled before it is destroyed.
  struct Timer : boost::intrusive::set_base_hook<boost::intrusive::optimize_size<true>> {
    explicit Timer(QueuePair& qp) : qp(qp) {}
    friend bool operator<(const Timer& one, const Timer& other) {
      return one.deadline < other.deadline;
    }

    QueuePair& qp;
    Time deadline = kNever;
  };

  /// Makes the timer expire no later than `deadline`, and perhaps earlier.
  void expire_by(Timer& timer, Time deadline) {
    // Most calls push a deadline back. That is left until the old deadline comes up.
    if (timer.is_linked() && timer.deadline <= deadline) return;
    cancel(timer);
    timer.deadline = deadline;
    running_.insert(timer);
  }
  void cancel(Timer& timer) {
    if (timer.is_linked()) running_.erase(running_.iterator_to(timer));
  }

  [[nodiscard]] Time next_deadline() const {
    return running_.empty() ? kNever : running_.begin()->deadline;
  }
  /// Stops the timer that expires first, and returns its queue pair. Requires that one is running.
  QueuePair& pop() {
    Timer& first = *running_.begin();
    cancel(first);
    return first.qp;
  }

 private:
  boost::intrusive::multiset<Timer, boost::intrusive::constant_time_size<false>> running_;
};

}  // namespace urnic::transport
