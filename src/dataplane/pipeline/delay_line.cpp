#include "dataplane/pipeline/delay_line.h"

#include <rte_mbuf.h>

#include <algorithm>

namespace urnic::dataplane {

DelayLine::~DelayLine() {
  for (const Held& held : held_) {
    rte_pktmbuf_free(held.frame.buffer);
    pool_.return_holdable();
  }
}

bool DelayLine::hold(const Frame& frame, Time due, unsigned overtakers) {
  if (!pool_.take_holdable()) return false;
  if (overtakers != 0) ++awaiting_overtakers_;
  held_.push_back({due, ++last_serial_, overtakers, frame});
  std::push_heap(held_.begin(), held_.end());
  return true;
}

void DelayLine::note_passing() {
  if (awaiting_overtakers_ == 0) return;
  for (Held& held : held_) {
    if (held.overtakers == 0 || --held.overtakers != 0) continue;
    held.due = {};
    --awaiting_overtakers_;
  }
  std::make_heap(held_.begin(), held_.end());
}

std::optional<Frame> DelayLine::take_due(Time now) {
  if (next_deadline() > now) return std::nullopt;
  std::pop_heap(held_.begin(), held_.end());
  const Held held = held_.back();
  held_.pop_back();
  pool_.return_holdable();
  if (held.overtakers != 0) --awaiting_overtakers_;
  return held.frame;
}

}  // namespace urnic::dataplane
