// The part of the send loop that makes runs of packets. Once the loop has sent a new packet of a
// reliable QP, the packets after it that would have the same headers are made from that one, with
// one check of the key and one update of the progress. Anything else is left to the loop.

#include "transport/queue_pair.h"
#include "transport/requester/requester.h"

namespace urnic::transport {
namespace {

/// All that the checks of an entry and the BTH of its packet depend on.
uint64_t shape_of(abi::ControlSegment control) {
  static_assert(offsetof(abi::ControlSegment, operand) == sizeof(uint64_t));
  constexpr auto kSignalled =
      std::bit_cast<std::array<uint64_t, 3>>(abi::ControlSegment{.flags = IBV_SEND_SIGNALED})[0];
  uint64_t shape = 0;
  std::memcpy(&shape, &control, sizeof(shape));
  return shape & ~kSignalled;
}

}  // namespace

/// How many more packets the turn and the window have room for. None, unless all is well.
uint32_t Requester::room_for_run(uint32_t budget) const {
  if (recovery_.mode() != LossRecovery::Mode::kNormal || qp_.state() != IBV_QPS_RTS ||
      unreadable_entry_) {
    return 0;
  }
  return std::min(budget, recovery_.max_in_flight() - progress_.in_flight());
}

void Requester::repeat_middle_packet(const SendRequest& request, TxBatch& batch, uint32_t& budget) {
  // The last packet of the message, and the last that there is room for, ask for an ACK.
  const uint32_t with_last =
      std::min(room_for_run(budget), packets_of(request.control()) - progress_.next_packet);
  if (with_last <= 1 || request.inline_data != nullptr) return;
  const uint32_t count = with_last - 1;
  const uint32_t mtu = path_.mtu_bytes;
  const Sender::Part part{progress_.next.entry, progress_.next_packet * mtu, mtu,
                          /*may_lend=*/true};
  Extents extents;
  if (!qp_.sender().resolve_payload(request, part.offset, count * mtu, extents) ||
      extents.all().size() != 1) {
    return;
  }
  const Extent& whole = extents.all().front();
  const TxBatch::Pattern pattern = batch.pattern_of_newest(path_.route);
  for (uint32_t i = 0; i < count; ++i) {
    const OpenPacket packet = batch.add_roce(pattern, progress_.next_psn() + i);
    set_extensions(packet, request.header, 0, 0);
    qp_.sender().read_payload(part, whole.part(i * mtu, mtu), packet.payload(), batch);
  }
  budget -= count;
  progress_.advance(count);
}

[[gnu::flatten]] void Requester::repeat_short_message(const SendRequest& request, TxBatch& batch,
                                                      uint32_t& budget) {
  SendQueue& queue = qp_.send_queue();
  SendQueue::Position next = progress_.next;
  const uint32_t most = room_for_run(budget);
  const uint64_t shape = shape_of(request.control());
  const bool is_inline = request.inline_data != nullptr;
  if (most == 0 || (!is_inline && request.list.size() != 1) || !queue.has(next.entry) ||
      shape_of(queue.control_at(next)) != shape) {
    return;
  }

  const uint32_t length = request.control().length;
  const uint32_t data_offset = abi::data_offset(qp_.type(), request.control().opcode);
  const CheckedKey key =
      is_inline ? CheckedKey{}
                : qp_.engine().keys().check_for_sending(*qp_.pd(), request.list.front().lkey);
  const TxBatch::Pattern pattern = batch.pattern_of_newest(path_.route);
  const wire::Psn first = progress_.next_psn();
  uint32_t count = 0;
  for (; count != most && queue.has(next.entry); ++count) {
    abi::SendHeader header;
    const uint8_t* data = queue.fetch_header(next, header) + data_offset;
    if (shape_of(header.control) != shape) break;
    ibv_sge sge{};
    if (!is_inline) {
      std::memcpy(&sge, wire::bytes_of(header).data() + data_offset, sizeof(sge));
      if (sge.length < length || !key.covers(sge.lkey, sge.addr, length)) break;
    }
    const OpenPacket packet = batch.add_roce(pattern, first + count);
    set_extensions(packet, header, 0, length);
    if (is_inline) {
      std::memcpy(packet.payload(), data, length);
    } else if (length != 0) {
      qp_.sender().read_payload({next.entry, 0, length, /*may_lend=*/true},
                                key.extent(sge.addr, length), packet.payload(), batch);
    }
    next.step_over(header.control);
  }
  budget -= count;
  progress_.pass_new_entries(next);
}

}  // namespace urnic::transport
