// The part of the requester that hears the answers: ACKs, NAKs and results.

#include "transport/queue_pair.h"
#include "transport/requester/requester.h"

namespace urnic::transport {
namespace {

using wire::Nak;
using wire::Operation;

constexpr uint8_t kUnlimitedRnrRetries = 7;

Fault fault_for(Nak nak) {
  switch (nak) {
    case Nak::kInvalidRequest: return Fault::kPeerInvalidRequest;
    case Nak::kRemoteAccessError: return Fault::kPeerAccessError;
    case Nak::kRemoteOperationalError: return Fault::kPeerOperationalError;
    default: return Fault::kBadResponse;
  }
}

}  // namespace

void Requester::handle_response(const wire::RocePacket& packet) {
  const bool is_result = packet.info->operation != Operation::kAck;
  // An ACK covers its own PSN. A NAK or a result covers only those before it.
  const bool is_ack = !is_result && packet.aeth().is_ack();
  const uint32_t distance = packet.psn().since(unacknowledged_);
  const uint32_t in_flight = horizon_.since(unacknowledged_);
  // A sequence NAK can name the next new PSN, if a stray copy of a packet drew it.
  const bool names_horizon =
      distance == in_flight && !is_result && Nak{packet.aeth().syndrome} == Nak::kSequenceError;
  if (distance >= in_flight && !names_horizon) return qp_.count(Counter::kDropStaleResponse);

  if (!acknowledge(packet.psn() + (is_ack ? 1 : 0))) return retry_once(Counter::kImpliedNak);
  if (is_result) return handle_result(packet);
  if (!is_ack && !names_horizon) handle_nak(packet);
}

/// Retires what lies before `until`. False if a READ or atomic that has no answer is in the way.
bool Requester::acknowledge(wire::Psn until) {
  const SendQueue& queue = qp_.send_queue();
  const wire::Psn before = unacknowledged_;
  while (!is_drained()) {
    const abi::ControlSegment control = queue.control_at(queue.head());
    if (kind_of(control.opcode).awaits_response()) break;
    if (until.since(head_psn_) < packets_of(control)) {
      unacknowledged_ = until;
      break;
    }
    retire_head(control);
  }
  if (unacknowledged_ != before) note_progress(unacknowledged_.since(before));
  return unacknowledged_ == until;
}

void Requester::retire_head(const abi::ControlSegment& control) {
  const bool passed_by_next = next_.entry != qp_.send_queue().head().entry;
  head_psn_ += packets_of(control);
  unacknowledged_ = head_psn_;
  qp_.complete_send(control);
  if (!passed_by_next) {
    rewind();
  } else if (kind_of(control.opcode).awaits_response()) {
    --queries_in_flight_;
  }
}

void Requester::note_progress(uint32_t packets) {
  if (!window_) return;
  // After a rewind, answers to the earlier transmission can overtake the resending.
  if (next_.entry == qp_.send_queue().head().entry) {
    next_packet_ = std::max(next_packet_, unacknowledged_.since(head_psn_));
  }
  retries_ = rnr_retries_ = 0;
  rewound_ = rnr_waiting_ = stalled_ = false;
  if (timed_ && *timed_ < unacknowledged_) {
    window_->note_round_trip(qp_.own_time() - timed_since_);
    timed_.reset();
  }
  window_->note_delivery(packets, qp_.engine().now());
  update_share();
  start_waiting();
  if (qp_.send_queue().has(next_.entry)) qp_.engine().schedule(qp_);
}

void Requester::handle_nak(const wire::RocePacket& packet) {
  const wire::Aeth& aeth = packet.aeth();
  if (aeth.is_rnr_nak()) return handle_rnr_nak(aeth.rnr_timer());
  if (Nak{aeth.syndrome} == Nak::kSequenceError) return retry_once(Counter::kSequenceNakReceived);
  qp_.fail_send(fault_for(Nak{aeth.syndrome}));
}

void Requester::handle_rnr_nak(uint8_t timer_code) {
  qp_.count(Counter::kRnrNakReceived);
  if (rnr_waiting_) return;
  const uint8_t allowed = qp_.attributes().rnr_retry;
  if (allowed != kUnlimitedRnrRetries && rnr_retries_++ >= allowed) {
    return qp_.fail_send(Fault::kRnrRetriesExhausted);
  }
  go_back();
  // The peer is alive, so a long wait for a receive does not add up the losses along the way.
  retries_ = 0;
  stalled_ = false;
  rewound_ = rnr_waiting_ = true;
  deadline_ = qp_.own_time() + rnr_delay(timer_code);
  set_alarm();
}

/// Takes the READ response or atomic ACK for the oldest unacknowledged PSN.
void Requester::handle_result(const wire::RocePacket& packet) {
  // PSNs outlast their entries only if the program shortened one in flight.
  if (is_drained()) return qp_.count(Counter::kDropStaleResponse);
  SendRequest request;
  Fault fault = qp_.send_queue().fetch(qp_.send_queue().head(), request);
  if (fault == Fault::kNone) fault = place_result(request, packet);
  if (fault != Fault::kNone) return qp_.fail_send(fault);

  unacknowledged_ += 1;
  const uint32_t answered = unacknowledged_.since(head_psn_);
  if (answered >= packets_of(request.control())) {
    retire_head(request.control());
    acknowledge(unacknowledged_);
  } else if (answered % kReadPartPackets == 0 && next_psn().since(head_psn_) >= answered) {
    --queries_in_flight_;
  }
  note_progress(1);
}

Fault Requester::place_result(const SendRequest& request, const wire::RocePacket& packet) {
  const WorkKind& kind = request.kind();
  const bool is_atomic_ack = packet.info->operation == Operation::kAtomicAck;
  if (!kind.awaits_response() || kind.is_atomic() != is_atomic_ack) return Fault::kBadResponse;
  if (kind.operation == Operation::kAtomicWrite) return Fault::kNone;

  // A resumed READ may be answered with First or with Middle, so only the length is checked.
  const uint64_t offset = uint64_t{unacknowledged_.since(head_psn_)} * qp_.mtu_bytes();
  const uint32_t length = std::min<uint64_t>(qp_.mtu_bytes(), request.control().length - offset);
  if (packet.payload.size() != (is_atomic_ack ? 0 : length)) return Fault::kBadResponse;
  Engine& engine = qp_.engine();
  Extents extents;
  if (!engine.keys().resolve_local(*qp_.pd(), request.list, offset, length, IBV_ACCESS_LOCAL_WRITE,
                                   extents)) {
    return Fault::kLocalKey;
  }

  const uint8_t* source = is_atomic_ack ? engine.dma().hold(packet.atomic_ack_eth().original.get())
                                        : packet.payload.data();
  engine.dma().scatter(extents.all(), source, engine.origin(qp_, Origin::Role::kResponseData, 0),
                       offset + length == request.control().length);
  return Fault::kNone;
}

void Requester::retry_once(Counter reason) {
  if (rewound_) return qp_.count(Counter::kDropStaleResponse);
  qp_.count(reason);
  retry();
}

void Requester::retry() {
  if (retries_++ >= qp_.attributes().retry_cnt) return qp_.fail_send(Fault::kRetriesExhausted);
  window_->note_loss();
  go_back();
  rewound_ = true;
  qp_.engine().schedule(qp_);
}

/// Takes all that is in flight for lost. Sending it again starts the timer.
void Requester::go_back() {
  rewind();
  probe_end_.reset();
  timed_.reset();
  check_at_ = kNever;
  if (!rnr_waiting_) deadline_ = kNever;
  update_share();
}

/// Makes the oldest unacknowledged packet the next one.
void Requester::rewind() {
  next_ = qp_.send_queue().head();
  next_first_psn_ = head_psn_;
  next_packet_ = unacknowledged_.since(head_psn_);
  queries_in_flight_ = 0;
}

}  // namespace urnic::transport
