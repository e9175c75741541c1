// The queue pairs that wait for a turn on a modelled link. Such a link takes frames only as fast as
// it can send them, and can be paused for one priority alone. So each priority has a line of its
// own, and one whose frames are backlogged holds up no other.
#pragma once

#include <array>

#include "transport/engine/qp_list.h"
#include "wire/priority.h"

namespace urnic::transport {

class PriorityTurns {
 public:
  void set_backlogged(wire::PrioritySet priorities) { backlogged_ = priorities; }
  void add(QpList::Link& link, uint8_t priority) { lines_[priority].add(link); }

  [[nodiscard]] bool has_turn() const { return next_priority() != wire::kPriorities; }
  /// The line whose first QP is next, or null. The priorities are taken in rotation.
  QpList* next_line() {
    const unsigned priority = next_priority();
    if (priority == wire::kPriorities) return nullptr;
    last_ = priority;
    return &lines_[priority];
  }

 private:
  [[nodiscard]] unsigned next_priority() const {
    for (unsigned step = 1; step <= wire::kPriorities; ++step) {
      const unsigned priority = (last_ + step) % wire::kPriorities;
      if (!lines_[priority].empty() && (backlogged_ & wire::set_of(priority)) == 0) return priority;
    }
    return wire::kPriorities;
  }

  std::array<QpList, wire::kPriorities> lines_;
  wire::PrioritySet backlogged_ = 0;
  unsigned last_ = 0;
};

}  // namespace urnic::transport
