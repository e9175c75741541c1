#include "transport/queues/send_queue.h"

namespace urnic::transport {
namespace {

constexpr auto kWorkKinds = [] {
  using enum wire::Code;
  using Op = wire::Operation;
  constexpr uint32_t kReliable = 1U << IBV_QPT_RC | 1U << IBV_QPT_XRC_SEND;
  constexpr uint32_t kConnected = kReliable | 1U << IBV_QPT_UC;
  constexpr uint32_t kRoce = kConnected | 1U << IBV_QPT_UD;
  constexpr uint32_t kAll = kRoce | 1U << IBV_QPT_RAW_PACKET;

  std::array<WorkKind, IBV_WR_ATOMIC_WRITE + 2> kinds{};
  kinds[IBV_WR_SEND] = {kAll, Op::kSend, IBV_WC_SEND, kSendOnly, kSendLast};
  kinds[IBV_WR_SEND_WITH_IMM] = {kRoce, Op::kSend, IBV_WC_SEND, kSendOnlyImmediate,
                                 kSendLastImmediate};
  kinds[IBV_WR_SEND_WITH_INV] = {kReliable, Op::kSend, IBV_WC_SEND, kSendOnlyInvalidate,
                                 kSendLastInvalidate};
  kinds[IBV_WR_RDMA_WRITE] = {kConnected, Op::kWrite, IBV_WC_RDMA_WRITE, kWriteOnly, kWriteLast};
  kinds[IBV_WR_RDMA_WRITE_WITH_IMM] = {kConnected, Op::kWrite, IBV_WC_RDMA_WRITE,
                                       kWriteOnlyImmediate, kWriteLastImmediate};
  kinds[IBV_WR_RDMA_READ] = {kReliable, Op::kRead, IBV_WC_RDMA_READ, kReadRequest};
  kinds[IBV_WR_ATOMIC_CMP_AND_SWP] = {kReliable, Op::kCompareSwap, IBV_WC_COMP_SWAP, kCompareSwap};
  kinds[IBV_WR_ATOMIC_FETCH_AND_ADD] = {kReliable, Op::kFetchAdd, IBV_WC_FETCH_ADD, kFetchAdd};
  kinds[IBV_WR_ATOMIC_WRITE] = {kReliable, Op::kAtomicWrite, IBV_WC_ATOMIC_WRITE, kAtomicWrite};
  kinds[IBV_WR_LOCAL_INV] = {kConnected, Op::kUnknown, IBV_WC_LOCAL_INV};
  kinds[IBV_WR_BIND_MW] = {kConnected, Op::kUnknown, IBV_WC_BIND_MW};
  return kinds;
}();

}  // namespace

const WorkKind& kind_of(uint8_t opcode) {
  return kWorkKinds[std::min<size_t>(opcode, kWorkKinds.size() - 1)];
}

SendQueue::SendQueue(Mapped<abi::SendRing> memory, ibv_qp_type type)
    : memory_(std::move(memory)), type_(type) {}

/// Reads the program's count again. False if it has not moved, or is impossible.
bool SendQueue::refresh() {
  if (memory_.ring.depth() == 0) return false;
  const uint32_t count = claimed();
  const uint32_t open = count - head_.entry;
  if (open > memory_.ring.depth() || open <= posted_ - head_.entry) return false;
  // A queue that had run dry has had nothing fetched ahead.
  if (posted_ == head_.entry) {
    for (uint32_t i = 0; i < std::min(open, 8U); ++i)
      __builtin_prefetch(memory_.ring.block(head_.block + i));
  }
  posted_ = count;
  return true;
}

Occupancy SendQueue::occupancy() const {
  const uint32_t depth = memory_.ring.depth();
  if (depth == 0) return {};
  return {std::min(memory_.ring.record().posted.load() - head_.entry, depth), depth};
}

abi::ControlSegment SendQueue::control_at(Position position) const {
  abi::ControlSegment control;
  std::memcpy(&control, memory_.ring.block(position.block), sizeof(control));
  return control;
}

Fault SendQueue::fetch(Position position, SendRequest& request) const {
  const uint8_t* entry = memory_.ring.block(position.block);
  std::memcpy(request.bytes.data(), entry, abi::kBlockBytes);
  const abi::ControlSegment& control = request.control();
  // Entries are in the program's cache. One that is not yet posted is left there, to be written.
  constexpr uint32_t kEntriesAhead = 6;
  if (posted_ - position.entry > kEntriesAhead) {
    const uint32_t ahead = position.block + kEntriesAhead * control.blocks;
    __builtin_prefetch(memory_.ring.block(ahead));
    __builtin_prefetch(memory_.ring.block(ahead + control.blocks / 2));
    __builtin_prefetch(memory_.ring.block(ahead + control.blocks - 1));
  }
  const WorkKind& kind = request.kind();
  if ((kind.qp_types & 1U << type_) == 0) return Fault::kBadEntry;
  if (control.length > abi::kMaxMessageBytes) return Fault::kMessageTooLong;

  const bool is_inline = request.has(IBV_SEND_INLINE);
  const size_t offset = abi::data_offset(type_, control.opcode);
  const size_t size = size_t{control.blocks} * abi::kBlockBytes;
  if (control.blocks > memory_.ring.entry_blocks() || control.sge_count > abi::kMaxSge ||
      offset + (is_inline ? control.length : control.sge_count * sizeof(ibv_sge)) > size) {
    return Fault::kBadEntry;
  }
  if (kind.awaits_response() && kind.operation != wire::Operation::kRead &&
      control.length != sizeof(uint64_t)) {
    return Fault::kMessageTooLong;
  }
  if (control.blocks > 1) {
    std::memcpy(&request.bytes[abi::kBlockBytes], entry + abi::kBlockBytes,
                size - abi::kBlockBytes);
  }
  const uint8_t* data = request.bytes.data() + offset;
  request.inline_data = is_inline ? data : nullptr;
  request.list = {reinterpret_cast<const ibv_sge*>(data), is_inline ? 0U : control.sge_count};
  return Fault::kNone;
}

bool SendQueue::await_doorbell() {
  if (wants_doorbell_ || is_followed_ || memory_.ring.depth() == 0) return true;
  wants_doorbell_ = true;
  memory_.ring.record().wants_doorbell.store(1, std::memory_order_relaxed);
  // Pairs with the fence in a post: either it sees the flag, or this sees its count.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return !refresh();
}

void SendQueue::waive_doorbell() {
  if (!wants_doorbell_) return;
  wants_doorbell_ = false;
  memory_.ring.record().wants_doorbell.store(0, std::memory_order_relaxed);
}

void SendQueue::follow() {
  is_followed_ = true;
  followed_to_ = claimed();
  waive_doorbell();
}

bool SendQueue::unfollow() {
  is_followed_ = false;
  await_doorbell();
  return !has_news();
}

void SendQueue::reset() {
  head_ = {};
  posted_ = 0;
  if (memory_.ring.depth() != 0) memory_.ring.record().posted.store(0);
}

}  // namespace urnic::transport
