#include "transport/requester/requester.h"

#include "transport/queue_pair.h"

namespace urnic::transport {

void Requester::start(wire::Psn first) {
  progress_.head_psn = progress_.unacknowledged = progress_.horizon = first;
  progress_.begun = qp_.send_queue().head().entry;
  unreadable_entry_.reset();
  recovery_.start();
}

bool Requester::is_drained() const { return qp_.send_queue().head().entry == progress_.begun; }

uint32_t Requester::packets_of(const abi::ControlSegment& control) const {
  return kind_of(control.opcode).is_local() ? 0 : path_.packets_for(control.length);
}

uint32_t Requester::packets_to_ask(const abi::ControlSegment& control) const {
  return std::min(packets_of(control) - progress_.next_packet,
                  kReadPartPackets - progress_.next_packet % kReadPartPackets);
}

bool Requester::has_entry_to_send() {
  return recovery_.mode() != LossRecovery::Mode::kRnrWait &&
         progress_.has_next_entry(qp_.send_queue(), qp_.state());
}

bool Requester::transmit(TxBatch& batch, uint32_t budget) {
  bool has_more = has_entry_to_send();
  if (!recovery_.begin_turn(has_more && budget != 0)) return false;
  while (has_more && budget != 0 && !recovery_.is_at_end_of_probe()) {
    has_more = send_entry(batch, budget) == Step::kSent && has_entry_to_send();
  }
  recovery_.end_turn();
  return has_more;
}

Requester::Step Requester::send_entry(TxBatch& batch, uint32_t& budget) {
  if (unreadable_entry_ == progress_.next.entry) return fail_in_order(Fault::kLocalMemory);
  SendRequest request;
  const Fault fault = qp_.send_queue().fetch(progress_.next, request);
  if (fault != Fault::kNone) return fail_in_order(fault);
  // Only an entry that was changed after it was posted can have fewer packets than were sent.
  if (progress_.next_packet != 0 && progress_.next_packet >= packets_of(request.control())) {
    return fail_in_order(Fault::kBadEntry);
  }
  if (!may_begin(request)) return Step::kBlocked;

  if (request.kind().awaits_response()) return send_read_or_atomic(request, batch, budget);
  if (!request.kind().is_local()) return send_message(request, batch, budget);
  --budget;
  return run_local(request);
}

bool Requester::may_begin(const SendRequest& request) const {
  if (request.has(IBV_SEND_FENCE) && progress_.next_packet == 0 &&
      progress_.reads_and_atomics != 0) {
    return false;
  }
  if (!request.kind().awaits_response()) return true;
  return progress_.reads_and_atomics < std::max<uint8_t>(qp_.attributes().max_rd_atomic, 1) &&
         progress_.in_flight() < recovery_.max_in_flight();
}

/// Completions keep their order, so a fault waits until its entry is the oldest.
Requester::Step Requester::fail_in_order(Fault fault) {
  if (progress_.next.entry == qp_.send_queue().head().entry) qp_.failures().fail_send(fault);
  return Step::kBlocked;
}

void Requester::fail_unreadable_entry(uint32_t entry) {
  unreadable_entry_ = entry;
  recovery_.go_back();
  qp_.engine().scheduler().schedule(qp_);
}

Requester::Step Requester::run_local(const SendRequest& request) {
  // An entry that is passed again on the way to a resend has already had its effect.
  if (progress_.next.entry == progress_.begun) {
    KeyTable& keys = qp_.engine().keys();
    const KeyTable::Claimant claimant{qp_.pd(), qp_.number()};
    const bool done =
        request.control().opcode == IBV_WR_BIND_MW
            ? keys.bind(claimant, request.header.bind)
            : keys.invalidate(claimant, request.control().operand, KeyTable::Invalidator::kOwner);
    if (!done) return fail_in_order(Fault::kBindRefused);
    qp_.engine().note_revoked_key();
  }
  note_sent(request, 0);
  acknowledge(progress_.unacknowledged);
  return Step::kSent;
}

Requester::Step Requester::send_message(const SendRequest& request, TxBatch& batch,
                                        uint32_t& budget) {
  const uint32_t mtu = path_.mtu_bytes;
  const uint32_t packets = packets_of(request.control());
  for (bool last = false; !last && budget != 0 && !recovery_.is_at_end_of_probe();) {
    if (progress_.in_flight() >= recovery_.max_in_flight()) return Step::kBlocked;
    last = progress_.next_packet + 1 == packets;
    if (recovery_.skips_next_packet()) {
      note_sent(request, 1);
      continue;
    }
    const uint32_t offset = progress_.next_packet * mtu;
    const uint32_t length = std::min(mtu, request.control().length - offset);
    Extents extents;
    if (!qp_.sender().resolve_payload(request, offset, length, extents)) {
      return fail_in_order(Fault::kLocalKey);
    }

    --budget;
    const wire::Code code = request.kind().code_for(progress_.next_packet == 0, last);
    // Every pause in sending follows a request for an ACK, so the timer never runs for nothing.
    const bool pauses = last || budget == 0 ||
                        progress_.in_flight() + 1 == recovery_.max_in_flight() ||
                        recovery_.mode() == LossRecovery::Mode::kProbing;
    const PacketHead head{
        .opcode = path_.opcode(code),
        .destination = path_.peer_number,
        .psn = progress_.next_psn(),
        .solicited = last && request.kind().takes_receive && request.has(IBV_SEND_SOLICITED),
        .ack_request = qp_.is_reliable() && pauses};
    // The answer to an earlier copy of a packet could complete its request at any time.
    const bool is_new_and_reliable = qp_.is_reliable() && head.psn == progress_.horizon;
    const OpenPacket packet = open_packet(request, batch, head, length);
    qp_.sender().gather_payload(request,
                                {progress_.next.entry, offset, length, is_new_and_reliable},
                                extents, packet.payload(), batch);
    note_sent(request, 1);
    if (!qp_.is_reliable()) acknowledge(progress_.horizon);
    if (!is_new_and_reliable) continue;
    if (packets == 1) repeat_short_message(request, batch, budget);
    if (offset != 0 && !pauses) repeat_middle_packet(request, batch, budget);
  }
  return Step::kSent;
}

/// Sends the one packet of an atomic, or of one part of a READ. Its answers count against the turn.
Requester::Step Requester::send_read_or_atomic(const SendRequest& request, TxBatch& batch,
                                               uint32_t& budget) {
  const bool has_payload = request.kind().payload != wire::Payload::kNone;
  const uint32_t length = has_payload ? request.control().length : 0;
  Extents extents;
  if (!qp_.sender().resolve_payload(request, 0, length, extents)) {
    return fail_in_order(Fault::kLocalKey);
  }

  const PacketHead head{.opcode = path_.opcode(request.kind().only),
                        .destination = path_.peer_number,
                        .psn = progress_.next_psn(),
                        .ack_request = true};
  const OpenPacket packet = open_packet(request, batch, head, length);
  qp_.sender().gather_payload(request, {progress_.next.entry, 0, length}, extents, packet.payload(),
                              batch);
  ++progress_.reads_and_atomics;
  const uint32_t packets = packets_to_ask(request.control());
  budget -= std::min(budget, packets);
  note_sent(request, packets);
  return Step::kSent;
}

OpenPacket Requester::open_packet(const SendRequest& request, TxBatch& batch,
                                  const PacketHead& head, uint32_t payload_bytes) {
  const OpenPacket packet = batch.add_roce(qp_, path_.route, head, payload_bytes);
  if (head.psn != progress_.horizon) {
    ++qp_.activity().resent_packets;
    qp_.count(Counter::kResentPackets);
  }
  if (packet.info.header_bytes == sizeof(wire::Bth)) return packet;

  // A READ that is resumed asks only for the rest of its part.
  const abi::ControlSegment& control = request.control();
  const uint32_t done = progress_.next_packet * path_.mtu_bytes;
  const uint32_t length =
      packet.info.answer == wire::Answer::kData
          ? std::min(control.length - done, packets_to_ask(control) * path_.mtu_bytes)
          : control.length - done;
  set_extensions(packet, request.header, done, length);
  return packet;
}

/// Sets the headers that follow the BTH. A RETH names `length` bytes from `offset` in the message.
void Requester::set_extensions(const OpenPacket& packet, const abi::SendHeader& header,
                               uint32_t offset, uint32_t length) {
  using wire::Be24, wire::Be32, wire::Be64;
  const wire::OpcodeInfo info = packet.info;
  const abi::ControlSegment& control = header.control;
  const abi::AtomicSegment& atomic = header.atomic;
  const abi::RdmaSegment& target = atomic.target;
  if (info.xrceth != 0)
    packet.emplace<wire::XrcEth>(info.xrceth, uint8_t{0}, Be24(control.srq_number));
  if (info.reth != 0) {
    packet.emplace<wire::Reth>(info.reth, Be64(target.address + offset), Be32(target.rkey),
                               Be32(length));
  }
  if (info.atomic_eth != 0) {
    packet.emplace<wire::AtomicEth>(info.atomic_eth, Be64(target.address), Be32(target.rkey),
                                    Be64(atomic.swap_or_add), Be64(atomic.compare));
  }
  packet.set(info.immediate, control.operand);
  packet.set(info.ieth, wire::Ieth{Be32(control.operand)});
}

/// Moves on by that many PSNs within the entry, and past it if they were its last.
void Requester::note_sent(const SendRequest& request, uint32_t packets) {
  if (progress_.next.entry == progress_.begun) ++progress_.begun;
  const bool was_idle = !recovery_.awaits_answer();
  if (packets != 0 && progress_.next_psn() == progress_.horizon) recovery_.note_new_packet();
  progress_.advance(packets);
  if (progress_.next_packet == packets_of(request.control()))
    progress_.step_over(request.control());
  if (was_idle) recovery_.restart_timers();
}

}  // namespace urnic::transport
