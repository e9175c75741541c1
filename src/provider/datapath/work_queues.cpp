#include "provider/datapath/work_queues.h"

#include <algorithm>

#include "abi/cache_line.h"
#include "provider/datapath/giving_way.h"

namespace urnic::provider {
namespace {

/// Makes `count` entries visible, and says whether the daemon asks to be told.
bool announce(abi::QueueRecord& record, uint32_t count) {
  // The store releases the entries and their data to the daemon's load of the count. The daemon
  // sets the flag and then reads the count, with a fence between. The fence here means that at
  // least one side sees the other's write. An exchange would do too, but it would start to wait for
  // the count's cache line only after the entry's had come.
  record.posted.store(count, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return record.wants_doorbell.load(std::memory_order_relaxed) != 0;
}

}  // namespace

SendQueue::SendQueue(Context& context, ibv_qp_type type, const ibv_qp_cap& cap)
    : type_(type),
      max_sge_(cap.max_send_sge),
      ring_(cap),
      memory_(context.arena().place(ring_)),
      starts_(std::make_unique_for_overwrite<uint32_t[]>(ring_.depth())) {}

std::nullptr_t SendQueue::refuse_as_full() {
  refuse(ENOMEM,
         "the send queue is full with %u work requests; a place is free only once its "
         "completion, or a later signalled one, has been polled",
         ring_.depth());
  return nullptr;
}

int SendQueue::set_list(std::span<const ibv_sge> list) {
  if (list.size() > max_sge_) {
    return refuse(ENOMEM, "%zu scatter entries are more than max_send_sge, which is %u",
                  list.size(), max_sge_);
  }
  auto* next = reinterpret_cast<ibv_sge*>(data());
  uint64_t length = 0;
  for (const ibv_sge& sge : list) {
    *next++ = sge;
    length += sge.length;
  }
  newest().control.flags &= ~IBV_SEND_INLINE;
  newest().control.sge_count = list.size();
  finish_data(reinterpret_cast<uint8_t*>(next), length);
  return 0;
}

void SendQueue::finish_data(const uint8_t* end, uint64_t length) {
  abi::ControlSegment& control = newest().control;
  // Too long a message is reported by its completion.
  control.length = std::min<uint64_t>(length, UINT32_MAX);
  control.blocks = abi::blocks_for(end - ring_.block(newest_.block));
  tail_.block = newest_.block + control.blocks;
  if (static_cast<int32_t>(claimed_end_ - tail_.block) <= 0) claim_blocks();
}

/// The daemon's core has the blocks ahead from the ring's last lap. An entry is too many stores for
/// the waits for two of them to overlap, and AMD's processors ignore a prefetch of a line that they
/// share. So this takes several free blocks at once, with one store to each.
void SendQueue::claim_blocks() {
  constexpr uint32_t kBlocksAtOnce = 32;
  const uint32_t oldest = starts_[credits.freed() & (ring_.depth() - 1)];
  const uint32_t capacity = ring_.depth() * ring_.entry_blocks();
  const uint32_t free = capacity - std::min(capacity, tail_.block - oldest);
  claimed_end_ = tail_.block + std::min(kBlocksAtOnce, free);
  for (uint32_t block = tail_.block; block != claimed_end_; ++block) *ring_.block(block) = 0;
}

bool SendQueue::publish() {
  if (!has_unpublished()) return false;
  published_ = tail_;
  note_progress();
  return announce(ring_.record(), published_.entry);
}

uint32_t SendQueue::publish_later() {
  published_ = tail_;
  note_progress();
  return published_.entry;
}

bool SendQueue::reveal(uint32_t count) const { return announce(ring_.record(), count); }

void SendQueue::reset() {
  published_ = tail_ = {};
  claimed_end_ = 0;
  credits.reset();
}

void SendQueue::flush(size_t room, std::vector<abi::Completion>& flushed) {
  // Acquire: pairs with announce() in another thread, since this holds no lock.
  const uint32_t posted = ring_.record().posted.load(std::memory_order_acquire);
  for (uint32_t index = credits.freed(); index != posted && room != 0; ++index, --room) {
    const uint8_t* entry = ring_.block(starts_[index & (ring_.depth() - 1)]);
    flushed.push_back({.wr_id = reinterpret_cast<const abi::ControlSegment*>(entry)->wr_id,
                       .cookie = credits.cookie(),
                       .entry_index = static_cast<uint16_t>(index),
                       .opcode = IBV_WC_SEND});
  }
}

ReceiveQueue::ReceiveQueue(Context& context, uint32_t max_wr, uint32_t max_sge, bool shared)
    : context_(context),
      ring_(max_wr, max_sge),
      memory_(context.arena().place(ring_)),
      shared_(shared) {
  refuse.name(&context.context, shared ? "post_srq_recv" : "post_wq_recv");
}

template <bool kIsInspected>
int ReceiveQueue::post_requests(ibv_recv_wr* request, ibv_recv_wr** bad_request, uint32_t doorbell,
                                Inspector* inspector) {
  if (is_inherited()) {
    *bad_request = request;
    return refuse(EPERM, kInheritedQueue);
  }
  std::unique_lock guard(lock);
  // Acquire: pairs with the daemon's release of `taken`, after it has copied those entries.
  const uint32_t freed =
      shared_ ? ring_.record().taken.load(std::memory_order_acquire) : credits.freed();
  int error = 0;
  for (; request != nullptr; request = request->next) {
    if constexpr (kIsInspected) inspector->before_post(*request, posted_ - freed);
    const auto count = static_cast<uint32_t>(request->num_sge);
    if (posted_ - freed >= ring_.depth() || count > ring_.max_sge()) {
      error = posted_ - freed >= ring_.depth()
                  ? refuse(ENOMEM, "the receive queue is full with %u work requests", ring_.depth())
                  : refuse(EINVAL,
                           "%d scatter entries are more than the %u that the queue was made for",
                           request->num_sge, ring_.max_sge());
      *bad_request = request;
      break;
    }
    constexpr uint32_t kEntriesAhead = 16;
    if (posted_ + kEntriesAhead - freed < ring_.depth())
      abi::claim_cache_line(ring_.entry(posted_ + kEntriesAhead));
    auto* header = reinterpret_cast<abi::ReceiveHeader*>(ring_.entry(posted_++));
    *header = {request->wr_id, count};
    if constexpr (kIsInspected) header->shadow = inspector->admit(*request, posted_ - 1);
    std::copy_n(request->sg_list, count, reinterpret_cast<ibv_sge*>(header + 1));
  }
  const bool must_ring = announce(ring_.record(), posted_);
  guard.unlock();
  if (must_ring) context_.ring(doorbell);
  return error;
}

int ReceiveQueue::post(ibv_recv_wr* request, ibv_recv_wr** bad_request, uint32_t doorbell) {
  return post_requests<false>(request, bad_request, doorbell, nullptr);
}

int ReceiveQueue::post(ibv_recv_wr* request, ibv_recv_wr** bad_request, uint32_t doorbell,
                       Inspector& inspector) {
  return post_requests<true>(request, bad_request, doorbell, &inspector);
}

void ReceiveQueue::flush(size_t room, std::vector<abi::Completion>& flushed) {
  const std::scoped_lock guard(lock);
  std::atomic<uint32_t>& taken = ring_.record().taken;
  uint32_t index = shared_ ? taken.load() : credits.freed();
  for (; index != posted_ && room != 0; ++index, --room) {
    flushed.push_back(
        {.wr_id = reinterpret_cast<const abi::ReceiveHeader*>(ring_.entry(index))->wr_id,
         .cookie = shared_ ? 0 : credits.cookie(),
         .entry_index = static_cast<uint16_t>(index),
         .opcode = IBV_WC_RECV});
  }
  if (shared_) taken = index;
}

void ReceiveQueue::reset() {
  posted_ = 0;
  credits.reset();
}

}  // namespace urnic::provider
