#include "provider/check/timing/completion_order.h"

namespace urnic::provider::check {
namespace {

/// How far ahead a completion can come from.
constexpr uint32_t kReorderWindow = 32;
constexpr uint32_t kMaxEmptyPolls = 4;

}  // namespace

uint32_t CompletionOrder::choose(Cq& cq, uint32_t wanted) {
  uint32_t count = cq.count_ready(cq.polled, wanted);
  if (std::exchange(has_new_promise_, false)) promised_ = cq.count_ready(cq.polled);
  if (promised_ != 0) {
    promised_ -= std::min(promised_, count);
    return count;
  }
  // A program that finds too little in a CQ with a channel may sleep, and no event would come.
  if (cq.channel == nullptr) {
    if (empty_polls_left_ != 0) return --empty_polls_left_, 0;
    empty_polls_left_ = random_() % kMaxEmptyPolls;
    count = 1 + random_() % count;
  }
  for (uint32_t i = 0; i < count; ++i) bring_forward(cq, cq.polled + i);
  return count;
}

/// Moves the oldest completion of one of the QPs to that position.
void CompletionOrder::bring_forward(Cq& cq, uint32_t position) {
  const uint32_t ready = cq.count_ready(position, kReorderWindow);
  const uint32_t qp_number = cq.ring.entry(position + random_() % ready).qp_number;
  uint32_t index = position;
  while (cq.ring.entry(index).qp_number != qp_number) ++index;
  const abi::Completion chosen = cq.ring.entry(index);
  for (; index != position; --index) cq.ring.publish(index, cq.ring.entry(index - 1));
  cq.ring.publish(position, chosen);
}

}  // namespace urnic::provider::check
