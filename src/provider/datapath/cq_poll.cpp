// Polling and arming completion queues, through both interfaces.

#include <ctime>

#include "provider/datapath/entry_points.h"
#include "provider/datapath/giving_way.h"

namespace urnic::provider {
namespace {

using abi::Completion;

/// Prefetches a later entry only if the daemon says that it is written. Otherwise the prefetch
/// would take a cache line that the daemon has yet to write.
void prefetch_follower(const Cq& cq, const Completion& completion) {
  constexpr uint32_t kEntriesAhead = 6;
  if (completion.followers < kEntriesAhead) return;
  __builtin_prefetch(&cq.ring.entry(cq.polled + kEntriesAhead));
}

/// The next completion, with its work queue's entries freed. It stays valid until release().
const Completion* take(Cq& cq) {
  if (!cq.ring.is_ready(cq.polled)) return nullptr;
  const Completion& completion = cq.ring.entry(cq.polled);
  prefetch_follower(cq, completion);
  if (completion.cookie != 0) {
    reinterpret_cast<Credits*>(completion.cookie)->free_through(completion.entry_index);
  }
  if (completion.has_explanation != 0) [[unlikely]]
    cq.owner.explain();
  ++cq.polled;
  return &completion;
}

/// Lets the daemon write over the entries that were taken. The release orders the reads of them
/// before that, and pairs with the load in count_unpolled().
void release(Cq& cq) {
  cq.ring.record().polled.store(cq.polled, std::memory_order_release);
  note_progress();
}

int poll_cq(ibv_cq* verbs, int capacity, ibv_wc* completions) {
  Cq& cq = Cq::of(verbs);
  if (cq.is_inherited()) return -EPERM;
  std::unique_lock guard(cq.lock);
  int count = 0;
  for (const Completion* next = nullptr; count < capacity && (next = take(cq)) != nullptr;) {
    completions[count++] = {.wr_id = next->wr_id,
                            .status = static_cast<ibv_wc_status>(next->status),
                            .opcode = static_cast<ibv_wc_opcode>(next->opcode),
                            .vendor_err = next->vendor_error,
                            .byte_len = next->byte_length,
                            .imm_data = next->operand,
                            .qp_num = next->qp_number,
                            .src_qp = next->source_qp,
                            .wc_flags = next->flags,
                            .sl = next->service_level};
  }
  if (count != 0) release(cq);
  guard.unlock();
  if (count != 0 || capacity <= 0) return count;
  const int error = after_empty_poll(cq);
  if (error == 0) return poll_cq(verbs, capacity, completions);
  return error == ENOENT ? 0 : -error;
}

int req_notify_cq(ibv_cq* verbs, int solicited_only) {
  Cq& cq = Cq::of(verbs);
  if (cq.is_inherited()) return EPERM;
  std::unique_lock guard(cq.lock);
  std::atomic<abi::Arming>& arming = cq.ring.record().arming;
  if (solicited_only == 0) {
    arming.store(abi::Arming::kAny);
  } else {
    // A request for any completion stands until it is met.
    abi::Arming off = abi::Arming::kOff;
    arming.compare_exchange_strong(off, abi::Arming::kSolicited);
  }
  // Pairs with the daemon's fence: either the daemon sees the arming, or this thread sees the new
  // entry and rings the doorbell.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const bool has_entries = cq.ring.is_ready(cq.polled);
  const uint32_t doorbell = cq.ring.record().doorbell.load(std::memory_order_relaxed);
  guard.unlock();
  if (has_entries) cq.owner.ring(doorbell);
  note_progress();
  return 0;
}

int next_poll(ibv_cq_ex* verbs) {
  Cq& cq = Cq::of(verbs);
  const Completion* next = take(cq);
  if (next == nullptr) return ENOENT;
  cq.current = next;
  cq.wr_id = next->wr_id;
  cq.status = static_cast<ibv_wc_status>(next->status);
  return 0;
}

template <bool kLocked>
int start_poll(ibv_cq_ex* verbs, ibv_poll_cq_attr* attributes) {
  Cq& cq = Cq::of(verbs);
  if (attributes != nullptr && attributes->comp_mask != 0) return EINVAL;
  if (cq.is_inherited()) return EPERM;
  if constexpr (kLocked) cq.lock.lock();
  if (next_poll(verbs) == 0) return 0;
  if constexpr (kLocked) cq.lock.unlock();
  const int error = after_empty_poll(cq);
  return error == 0 ? start_poll<kLocked>(verbs, attributes) : error;
}

template <bool kLocked>
void end_poll(ibv_cq_ex* verbs) {
  Cq& cq = Cq::of(verbs);
  release(cq);
  if constexpr (kLocked) cq.lock.unlock();
}

template <typename Result, auto kField>
Result read(ibv_cq_ex* cq) {
  return static_cast<Result>(Cq::of(cq).current->*kField);
}

template <typename Result>
Result read_zero(ibv_cq_ex* /*cq*/) {
  return 0;
}

uint64_t nanoseconds_on(clockid_t clock) {
  timespec now{};
  ::clock_gettime(clock, &now);
  return now.tv_sec * uint64_t{1'000'000'000} + now.tv_nsec;
}

/// How far the wall clock is ahead of the device's, which changes only when the wall clock is set.
/// The coarse clocks advance together at each tick, so between two ticks their difference is exact.
uint64_t wallclock_offset() {
  constexpr int kAttempts = 4;
  uint64_t offset = 0;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const uint64_t tick = nanoseconds_on(CLOCK_MONOTONIC_COARSE);
    offset = nanoseconds_on(CLOCK_REALTIME_COARSE) - tick;
    if (nanoseconds_on(CLOCK_MONOTONIC_COARSE) == tick) break;
  }
  return offset;
}

uint64_t read_wallclock(ibv_cq_ex* cq) {
  const Cq& queue = Cq::of(cq);
  // Fabric time falls behind whenever it is slowed, so only the daemon knows the offset now.
  const std::optional<uint64_t> fabric_time = queue.owner.fabric_time();
  return queue.current->timestamp +
         (fabric_time ? nanoseconds_on(CLOCK_REALTIME) - *fabric_time : wallclock_offset());
}

}  // namespace

int after_empty_poll(Cq& cq) {
  if (cq.owner.is_daemon_leaving()) [[unlikely]] {
    if (cq.flush_if_daemon_gone()) return 0;
    if (cq.owner.is_daemon_gone() && cq.attached_queues.lacks_flush_completion())
      return kDaemonGone;
  }
  if (!give_way(cq)) return ENOENT;
  // Milliseconds may have passed. A program that was told "empty" now could read its peer's
  // disconnect before a completion that came first.
  const std::scoped_lock guard(cq.lock);
  return cq.ring.is_ready(cq.polled) ? 0 : ENOENT;
}

void install_readers(ibv_cq_ex& cq, bool single_threaded) {
  cq.start_poll = single_threaded ? start_poll<false> : start_poll<true>;
  cq.next_poll = next_poll;
  cq.end_poll = single_threaded ? end_poll<false> : end_poll<true>;
  cq.read_opcode = read<ibv_wc_opcode, &Completion::opcode>;
  cq.read_vendor_err = read<uint32_t, &Completion::vendor_error>;
  cq.read_wc_flags = read<unsigned, &Completion::flags>;
  cq.read_byte_len = read<uint32_t, &Completion::byte_length>;
  cq.read_imm_data = read<__be32, &Completion::operand>;
  cq.read_qp_num = read<uint32_t, &Completion::qp_number>;
  cq.read_src_qp = read<uint32_t, &Completion::source_qp>;
  cq.read_slid = read_zero<uint32_t>;
  cq.read_sl = read<uint8_t, &Completion::service_level>;
  cq.read_dlid_path_bits = read_zero<uint8_t>;
  cq.read_completion_ts = read<uint64_t, &Completion::timestamp>;
  cq.read_cvlan = read<uint16_t, &Completion::vlan>;
  cq.read_flow_tag = read<uint32_t, &Completion::flow_tag>;
  cq.read_completion_wallclock_ns = read_wallclock;
}

void install_poll_verbs(verbs_context& verbs) {
  verbs.context.ops.poll_cq = poll_cq;
  verbs.context.ops.req_notify_cq = req_notify_cq;
}

}  // namespace urnic::provider
