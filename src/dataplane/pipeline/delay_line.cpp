#include "dataplane/pipeline/delay_line.h"

#include <rte_mbuf.h>

#include <algorithm>

namespace urnic::dataplane {

DelayLine::~DelayLine() {
  for (const Held& held : held_) rte_pktmbuf_free(held.traveller.frame);
}

bool DelayLine::hold(const Traveller& traveller, Time due, unsigned overtakers) {
  if (pool_.held == Mempool::kHoldable) return false;
  ++pool_.held;
  if (overtakers != 0) ++awaiting_overtakers_;
  held_.push_back({due, ++last_serial_, overtakers, traveller});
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

std::optional<Traveller> DelayLine::take_due(Time now) {
  if (next_deadline() > now) return std::nullopt;
  std::pop_heap(held_.begin(), held_.end());
  const Held held = held_.back();
  held_.pop_back();
  --pool_.held;
  if (held.overtakers != 0) --awaiting_overtakers_;
  return held.traveller;
}

}  // namespace urnic::dataplane
