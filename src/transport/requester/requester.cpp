#include "transport/requester/requester.h"

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

using wire::Code;
using wire::Operation;

Code code_for(const WorkKind& kind, bool first, bool last) {
  if (last) return first ? kind.only : kind.last;
  if (kind.operation == Operation::kSend) return first ? Code::kSendFirst : Code::kSendMiddle;
  return first ? Code::kWriteFirst : Code::kWriteMiddle;
}

}  // namespace

void Requester::join(std::shared_ptr<SendWindow> window) {
  stop();
  window_ = std::move(window);
}

void Requester::stop() {
  if (!window_) return;
  window_->leave_line(share_);
  window_->charge(share_, 0);
}

void Requester::update_share() {
  if (probe_end_ && !(next_psn() < *probe_end_)) probe_end_.reset();
  if (!window_) return;
  const bool counts = !stalled_ && qp_.state() != IBV_QPS_ERR;
  window_->charge(share_, counts ? probe_end_.value_or(next_psn()).since(unacknowledged_) : 0);
}

void Requester::start(wire::Psn first) {
  head_psn_ = unacknowledged_ = horizon_ = first;
  begun_ = qp_.send_queue().head().entry;
  condemned_.reset();
  retries_ = rnr_retries_ = 0;
  rnr_waiting_ = rewound_ = stalled_ = false;
  go_back();
}

bool Requester::is_drained() const { return qp_.send_queue().head().entry == begun_; }

uint32_t Requester::packets_of(const abi::ControlSegment& control) const {
  return kind_of(control.opcode).is_local() ? 0 : qp_.packets_for(control.length);
}

uint32_t Requester::packets_to_ask(const abi::ControlSegment& control) const {
  return std::min(packets_of(control) - next_packet_,
                  kReadPartPackets - next_packet_ % kReadPartPackets);
}

bool Requester::has_entry_to_send() {
  return !rnr_waiting_ && qp_.send_queue().has(next_.entry) &&
         (qp_.state() != IBV_QPS_SQD || next_.entry != begun_);
}

bool Requester::transmit(TxBatch& batch, uint32_t budget) {
  const bool is_probe = probe_end_.has_value();
  bool more = has_entry_to_send();
  if (window_) {
    if (!more || budget == 0 || is_probe || stalled_) {
      window_->leave_line(share_);
    } else if (!window_->admit(share_)) {
      return false;
    }
  }
  // New packets may not ride on a probe's turn, which the shared window did not grant.
  while (more && budget != 0 && !(is_probe && next_psn() == probe_end_)) {
    more = send_entry(batch, budget) == Step::kSent && has_entry_to_send();
  }
  update_share();
  return more;
}

Requester::Step Requester::send_entry(TxBatch& batch, uint32_t& budget) {
  if (condemned_ == next_.entry) return fail_in_order(Fault::kLocalMemory);
  SendRequest request;
  const Fault fault = qp_.send_queue().fetch(next_, request);
  if (fault != Fault::kNone) return fail_in_order(fault);
  // Only an entry that was changed after it was posted can have fewer packets than were sent.
  if (next_packet_ != 0 && next_packet_ >= packets_of(request.control())) {
    return fail_in_order(Fault::kBadEntry);
  }
  if (!may_begin(request)) return Step::kBlocked;

  if (request.kind().awaits_response()) return send_query(request, batch, budget);
  if (!request.kind().is_local()) return send_message(request, batch, budget);
  --budget;
  return run_local(request);
}

bool Requester::may_begin(const SendRequest& request) const {
  if (request.has(IBV_SEND_FENCE) && next_packet_ == 0 && queries_in_flight_ != 0) return false;
  if (!request.kind().awaits_response()) return true;
  return queries_in_flight_ < std::max<uint8_t>(qp_.attributes().max_rd_atomic, 1) &&
         in_flight() < own_window();
}

/// Completions keep their order, so a fault waits until its entry is the oldest.
Requester::Step Requester::fail_in_order(Fault fault) {
  if (next_.entry == qp_.send_queue().head().entry) qp_.fail_send(fault);
  return Step::kBlocked;
}

void Requester::condemn(uint32_t entry) {
  condemned_ = entry;
  go_back();
  qp_.engine().schedule(qp_);
}

Requester::Step Requester::run_local(const SendRequest& request) {
  // An entry that is passed again on the way to a resend has already had its effect.
  if (next_.entry == begun_) {
    KeyTable& keys = qp_.engine().keys();
    const KeyTable::Claimant claimant{qp_.pd(), qp_.number()};
    const bool done = request.control().opcode == IBV_WR_BIND_MW
                          ? keys.bind(claimant, request.header.bind)
                          : keys.invalidate_locally(claimant, request.control().operand);
    if (!done) return fail_in_order(Fault::kBindRefused);
  }
  note_sent(request, 0);
  acknowledge(unacknowledged_);
  return Step::kSent;
}

Requester::Step Requester::send_message(const SendRequest& request, TxBatch& batch,
                                        uint32_t& budget) {
  const uint32_t mtu = qp_.mtu_bytes();
  const uint32_t packets = packets_of(request.control());
  for (bool last = false; !last && budget != 0;) {
    if (next_psn() == probe_end_) break;
    if (in_flight() >= own_window()) return Step::kBlocked;
    last = next_packet_ + 1 == packets;
    if (probe_end_ && in_flight() != 0 && next_psn() + 1 != *probe_end_) {
      note_sent(request, 1);
      continue;
    }
    const uint32_t offset = next_packet_ * mtu;
    const uint32_t length = std::min(mtu, request.control().length - offset);
    Extents extents;
    if (!qp_.resolve_payload(request, offset, length, extents)) {
      return fail_in_order(Fault::kLocalKey);
    }

    --budget;
    const Code code = code_for(request.kind(), next_packet_ == 0, last);
    const bool takes_receive = request.control().opcode != IBV_WR_RDMA_WRITE;
    // Every pause in sending follows a request for an ACK, so the timer never runs for nothing.
    const bool pauses = last || budget == 0 || in_flight() + 1 == own_window() || probe_end_;
    const PacketHead head{.opcode = qp_.opcode(code),
                          .destination = qp_.peer_number(),
                          .psn = next_psn(),
                          .solicited = last && takes_receive && request.has(IBV_SEND_SOLICITED),
                          .ack_request = qp_.is_reliable() && pauses};
    const OpenPacket packet = open_packet(request, batch, head, length);
    qp_.gather_payload(request, next_.entry, {offset, length}, extents, packet.payload(), batch);
    note_sent(request, 1);
    if (!qp_.is_reliable()) acknowledge(horizon_);
  }
  return Step::kSent;
}

/// Sends the one packet of an atomic, or of one part of a READ. Its answers count against the turn.
Requester::Step Requester::send_query(const SendRequest& request, TxBatch& batch,
                                      uint32_t& budget) {
  const bool has_payload = request.kind().operation == Operation::kAtomicWrite;
  const uint32_t length = has_payload ? request.control().length : 0;
  Extents extents;
  if (!qp_.resolve_payload(request, 0, length, extents)) return fail_in_order(Fault::kLocalKey);

  const PacketHead head{.opcode = qp_.opcode(request.kind().only),
                        .destination = qp_.peer_number(),
                        .psn = next_psn(),
                        .ack_request = true};
  const OpenPacket packet = open_packet(request, batch, head, length);
  qp_.gather_payload(request, next_.entry, {0, length}, extents, packet.payload(), batch);
  ++queries_in_flight_;
  const uint32_t packets = packets_to_ask(request.control());
  budget -= std::min(budget, packets);
  note_sent(request, packets);
  return Step::kSent;
}

OpenPacket Requester::open_packet(const SendRequest& request, TxBatch& batch,
                                  const PacketHead& head, uint32_t payload_bytes) {
  using wire::Be24, wire::Be32, wire::Be64;
  const OpenPacket packet = batch.add_roce(qp_, qp_.route(), head, payload_bytes);
  if (head.psn != horizon_) ++qp_.activity().resent_packets;
  const wire::OpcodeInfo& info = packet.info;
  if (info.header_bytes == sizeof(wire::Bth)) return packet;

  const abi::ControlSegment& control = request.control();
  const abi::AtomicSegment& atomic = request.header.atomic;
  const abi::RdmaSegment& target = atomic.target;
  // A READ that is resumed asks only for the rest of its part.
  const uint32_t done = next_packet_ * qp_.mtu_bytes();
  const uint32_t length =
      control.opcode == IBV_WR_RDMA_READ
          ? std::min(control.length - done, packets_to_ask(control) * qp_.mtu_bytes())
          : control.length - done;
  packet.set(info.xrceth, wire::XrcEth{0, Be24(control.srq_number)});
  packet.set(info.reth, wire::Reth{Be64(target.address + done), Be32(target.rkey), Be32(length)});
  packet.set(info.atomic_eth, wire::AtomicEth{Be64(target.address), Be32(target.rkey),
                                              Be64(atomic.swap_or_add), Be64(atomic.compare)});
  packet.set(info.immediate, control.operand);
  packet.set(info.ieth, wire::Ieth{Be32(control.operand)});
  return packet;
}

/// Moves on by that many PSNs within the entry, and past it if they were its last.
void Requester::note_sent(const SendRequest& request, uint32_t packets) {
  if (next_.entry == begun_) ++begun_;
  const bool was_idle = in_flight() == 0 && !probe_end_;
  if (!timed_ && packets != 0 && next_psn() == horizon_) {
    timed_ = horizon_;
    timed_since_ = qp_.own_time();
  }
  next_packet_ += packets;
  if (next_psn().since(unacknowledged_) > horizon_.since(unacknowledged_)) horizon_ = next_psn();
  if (next_packet_ == packets_of(request.control())) {
    next_first_psn_ = next_psn();
    next_packet_ = 0;
    next_.step_over(request.control());
  }
  if (was_idle) start_waiting();
}

}  // namespace urnic::transport
