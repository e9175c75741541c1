#include "transport/queues/receive_queue.h"

#include <fmt/format.h>

#include "abi/error.h"
#include "transport/engine.h"

namespace urnic::transport {

ReceiveQueue::ReceiveQueue(Engine& engine, Setup setup)
    : tables_(engine.tables()), setup_(std::move(setup)) {
  if (setup_.xrcd) number_ = tables_.xrc_srqs.add(*this, engine.index());
}

ReceiveQueue::~ReceiveQueue() {
  if (setup_.xrcd) tables_.xrc_srqs.remove(number_);
}

uint32_t ReceiveQueue::count_posted() {
  // Acquire: the entries were written before the count.
  const uint32_t claimed = ring().record().posted.load(std::memory_order_acquire);
  if (claimed - taken_ <= ring().depth()) posted_ = claimed;
  return posted_ - taken_;
}

bool ReceiveQueue::peek(ReceiveRequest& request) {
  if (posted_ == taken_ && count_posted() == 0) return false;
  constexpr uint32_t kEntriesAhead = 8;
  if (posted_ - taken_ > kEntriesAhead) __builtin_prefetch(ring().entry(taken_ + kEntriesAhead));
  const uint8_t* entry = ring().entry(taken_);
  std::memcpy(&request.header, entry, sizeof(request.header));
  request.header.sge_count = std::min(request.header.sge_count, ring().max_sge());
  request.index = taken_;
  request.capacity = 0;
  for (size_t i = 0; i < request.header.sge_count; ++i) {
    std::memcpy(&request.sges[i], entry + sizeof(request.header) + i * sizeof(ibv_sge),
                sizeof(ibv_sge));
    request.capacity += request.sges[i].length;
  }
  return true;
}

void ReceiveQueue::consume() {
  ++taken_;
  if (!setup_.shared) return;
  // Release: the entry has been copied, so the program may write over it.
  ring().record().taken.store(taken_, std::memory_order_release);
  if (posted_ - taken_ < limit_ && count_posted() < limit_) {
    limit_ = 0;
    setup_.events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
  }
}

void ReceiveQueue::watch_posts(bool watch) const {
  ring().record().wants_doorbell.store(watch ? 1 : 0);
  // Pairs with the fence in a post: either it sees the flag, or the next peek() sees its entry.
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void ReceiveQueue::reset() {
  watch_posts(false);
  ring().record().posted.store(0);
  posted_ = taken_ = 0;
}

ibv_srq_attr ReceiveQueue::attributes() const { return {ring().depth(), ring().max_sge(), limit_}; }

void ReceiveQueue::modify(std::optional<Mapped<abi::ReceiveRing>> memory, uint32_t limit) {
  const abi::ReceiveRing& target = memory ? memory->ring : ring();
  abi::check_range("srq_limit", limit, 0, target.depth());
  if (count_posted() > target.depth()) {
    throw abi::Error(EINVAL, fmt::format("the SRQ holds {} receives, which do not fit in {}",
                                         posted_ - taken_, target.depth()));
  }
  limit_ = limit;
  if (!memory) return;
  for (uint32_t i = taken_; i != posted_; ++i) {
    std::memcpy(target.entry(i), ring().entry(i), ring().entry_bytes());
  }
  target.record().posted.store(posted_);
  target.record().taken.store(taken_);
  setup_.memory = std::move(*memory);
}

}  // namespace urnic::transport
