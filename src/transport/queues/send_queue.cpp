#include "transport/queues/send_queue.h"

namespace urnic::transport {
namespace {

constexpr WorkKind join_with_packets(const abi::WorkOpcode& work) {
  WorkKind kind{.qp_types = work.qp_types, .completion = work.completion};
  if (work.bth_code == abi::WorkOpcode::kNoPacket) return kind;
  const auto info_for = [](wire::Code code) {
    return wire::opcode_info(wire::make_opcode(wire::Service::kRc, code));
  };
  kind.only = wire::Code{work.bth_code};
  const wire::OpcodeInfo only = info_for(kind.only);
  kind.operation = only.operation;
  kind.payload = only.payload;
  kind.answer = only.answer;
  kind.takes_receive = only.operation == wire::Operation::kSend || only.immediate != 0;

  constexpr uint8_t kCodes = 32;
  for (uint8_t number = 0; number < kCodes; ++number) {
    const wire::Code code{number};
    const wire::OpcodeInfo info = info_for(code);
    if (info.operation != only.operation) continue;
    const bool has_same_operand =
        (info.immediate != 0) == (only.immediate != 0) && (info.ieth != 0) == (only.ieth != 0);
    if (!info.last) (info.first ? kind.first : kind.middle) = code;
    if (info.last && !info.first && has_same_operand) kind.last = code;
  }
  return kind;
}

constexpr auto kWorkKinds = [] {
  std::array<WorkKind, abi::kWorkOpcodes.size()> kinds{};
  std::ranges::transform(abi::kWorkOpcodes, kinds.begin(), join_with_packets);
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

const uint8_t* SendQueue::fetch_header(Position position, abi::SendHeader& header) const {
  const uint8_t* entry = memory_.ring.block(position.block);
  std::memcpy(&header, entry, sizeof(header));
  const uint32_t blocks = header.control.blocks;
  // Entries are in the program's cache. One that is not yet posted is left there, to be written.
  constexpr uint32_t kEntriesAhead = 6;
  if (posted_ - position.entry > kEntriesAhead) {
    const uint32_t ahead = position.block + kEntriesAhead * blocks;
    __builtin_prefetch(memory_.ring.block(ahead));
    if (blocks > 1) {
      __builtin_prefetch(memory_.ring.block(ahead + blocks / 2));
      __builtin_prefetch(memory_.ring.block(ahead + blocks - 1));
    }
  }
  return entry;
}

Fault SendQueue::fetch(Position position, SendRequest& request) const {
  const uint8_t* entry = fetch_header(position, request.header);
  const abi::ControlSegment& control = request.control();
  const WorkKind& kind = request.kind();
  if ((kind.qp_types & 1U << type_) == 0) return Fault::kBadEntry;
  if (control.length > abi::kMaxMessageBytes) return Fault::kMessageTooLong;

  const bool is_inline = request.has(IBV_SEND_INLINE);
  const size_t offset = abi::data_offset(type_, control.opcode);
  const size_t end = offset + (is_inline ? control.length : control.sge_count * sizeof(ibv_sge));
  if (control.blocks > memory_.ring.entry_blocks() || control.sge_count > abi::kMaxSge ||
      end > size_t{control.blocks} * abi::kBlockBytes) {
    return Fault::kBadEntry;
  }
  if (kind.moves_one_word() && control.length != sizeof(uint64_t)) {
    return Fault::kMessageTooLong;
  }
  if (!is_inline && end > abi::kBlockBytes) {
    std::memcpy(&request.bytes[abi::kBlockBytes], entry + abi::kBlockBytes, end - abi::kBlockBytes);
  }
  request.inline_data = is_inline ? entry + offset : nullptr;
  request.list = {reinterpret_cast<const ibv_sge*>(request.bytes.data() + offset),
                  is_inline ? 0U : control.sge_count};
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
  return !has_new_posts();
}

void SendQueue::reset() {
  head_ = {};
  posted_ = 0;
  if (memory_.ring.depth() != 0) memory_.ring.record().posted.store(0);
}

}  // namespace urnic::transport
