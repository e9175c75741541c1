#include "transport/queues/completion_queue.h"

#include <fmt/format.h>

#include "abi/cache_line.h"
#include "abi/error.h"

namespace urnic::transport {

uint32_t CompletionQueue::count_unpolled() {
  // Acquire: the program has finished with the entries that it counts as polled.
  const uint32_t claimed = ring().record().polled.load(std::memory_order_acquire);
  if (pushed_ - claimed <= pushed_ - polled_) polled_ = claimed;
  return pushed_ - polled_;
}

void CompletionQueue::expect() { abi::claim_cache_line(&ring().entry(pushed_ + expected_++)); }

bool CompletionQueue::push(const abi::Completion& completion, bool solicited) {
  if (expected_ != 0) --expected_;
  if (overrun_) return false;
  if (pushed_ - polled_ == ring().depth() && count_unpolled() == ring().depth()) {
    if (setup_.ignore_overrun) return true;
    overrun_ = true;
    return false;
  }
  ring().fill(pushed_, completion, std::min<uint32_t>(expected_, UINT8_MAX));
  // The first of a run is released last. A program that followed close behind would otherwise take
  // each line back just before it is written.
  if (pushed_ != announced_) ring().release(pushed_);
  ++pushed_;
  if (solicited || completion.status != IBV_WC_SUCCESS) solicited_end_ = pushed_;
  return true;
}

void CompletionQueue::announce() {
  expected_ = 0;
  if (announced_ != pushed_) ring().release(announced_);
  note_news();
  notify_from(std::exchange(announced_, pushed_));
}

void CompletionQueue::notify_from(uint32_t first) {
  if (!setup_.channel.sink) return;
  // The program arms and then looks for entries; this side publishes and then looks at the arming.
  // With a fence on each side, at least one of them sees the other.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::atomic<abi::Arming>& arming = ring().record().arming;
  const abi::Arming wanted = arming.load(std::memory_order_acquire);
  if (wanted == abi::Arming::kOff) return;
  const uint32_t candidates = std::min(pushed_ - first, pushed_ - notified_end_);
  const bool solicited_only = wanted == abi::Arming::kSolicited;
  if (candidates <= (solicited_only ? pushed_ - solicited_end_ : 0)) return;
  notified_end_ = solicited_only ? solicited_end_ : pushed_ - candidates + 1;
  // The program arms again only after it has read the event, and the pipe orders this before that.
  arming.store(abi::Arming::kOff);
  setup_.channel.raise({});
}

void CompletionQueue::resize(Mapped<abi::CompletionRing> memory) {
  const uint32_t unpolled = count_unpolled();
  if (unpolled > memory.ring.depth()) {
    throw abi::Error(EINVAL, fmt::format("the CQ holds {} completions, which do not fit in {}",
                                         unpolled, memory.ring.depth()));
  }
  for (uint32_t i = 0; i < unpolled; ++i) memory.ring.publish(i, ring().entry(polled_ + i));
  memory.ring.record().arming.store(ring().record().arming.load());
  setup_.memory = std::move(memory);
  solicited_end_ -= polled_;
  notified_end_ -= polled_;
  announced_ = pushed_ = unpolled;
  polled_ = 0;
}

}  // namespace urnic::transport
