// The part of the requester that hears the answers: ACKs, NAKs and results.

#include "transport/queue_pair.h"
#include "transport/requester/requester.h"

namespace urnic::transport {
namespace {

using wire::Nak;
using wire::Operation;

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
  const uint32_t distance = packet.psn().since(progress_.unacknowledged);
  const uint32_t unanswered = progress_.horizon.since(progress_.unacknowledged);
  // A sequence NAK can name the next new PSN, if a stray copy of a packet drew it.
  const bool names_horizon =
      distance == unanswered && !is_result && Nak{packet.aeth().syndrome} == Nak::kSequenceError;
  if (distance >= unanswered && !names_horizon) return qp_.count(Counter::kDropStaleResponse);

  if (!acknowledge(packet.psn() + (is_ack ? 1 : 0)))
    return recovery_.handle_gap(Counter::kImpliedNak);
  if (is_result) return handle_result(packet);
  if (!is_ack && !names_horizon) handle_nak(packet);
}

/// Retires what lies before `until`. False if a READ or atomic that has no answer is in the way.
bool Requester::acknowledge(wire::Psn until) {
  const SendQueue& queue = qp_.send_queue();
  const wire::Psn before = progress_.unacknowledged;
  while (!is_drained()) {
    const abi::ControlSegment control = queue.control_at(queue.head());
    if (kind_of(control.opcode).awaits_response()) break;
    if (until.since(progress_.head_psn) < packets_of(control)) {
      progress_.unacknowledged = until;
      break;
    }
    retire_head(control);
  }
  if (progress_.unacknowledged != before) note_progress(progress_.unacknowledged.since(before));
  return progress_.unacknowledged == until;
}

void Requester::retire_head(const abi::ControlSegment& control) {
  const bool passed_by_next = progress_.next.entry != qp_.send_queue().head().entry;
  progress_.head_psn += packets_of(control);
  progress_.unacknowledged = progress_.head_psn;
  qp_.sender().complete(control);
  if (!passed_by_next) {
    progress_.rewind(qp_.send_queue());
  } else if (kind_of(control.opcode).awaits_response()) {
    --progress_.reads_and_atomics;
  }
}

void Requester::note_progress(uint32_t packets) {
  if (!has_window()) return;
  // After a rewind, answers to the earlier transmission can overtake the resending.
  if (progress_.next.entry == qp_.send_queue().head().entry) {
    progress_.next_packet =
        std::max(progress_.next_packet, progress_.unacknowledged.since(progress_.head_psn));
  }
  recovery_.note_progress(packets);
  if (qp_.send_queue().has(progress_.next.entry)) qp_.engine().scheduler().schedule(qp_);
}

void Requester::handle_nak(const wire::RocePacket& packet) {
  const wire::Aeth& aeth = packet.aeth();
  if (aeth.is_rnr_nak()) return recovery_.handle_rnr_nak(aeth.rnr_timer());
  if (Nak{aeth.syndrome} == Nak::kSequenceError)
    return recovery_.handle_gap(Counter::kSequenceNakReceived);
  qp_.failures().fail_send(fault_for(Nak{aeth.syndrome}));
}

/// Takes the READ response or atomic ACK for the oldest unacknowledged PSN.
void Requester::handle_result(const wire::RocePacket& packet) {
  // PSNs outlast their entries only if the program shortened one in flight.
  if (is_drained()) return qp_.count(Counter::kDropStaleResponse);
  SendRequest request;
  Fault fault = qp_.send_queue().fetch(qp_.send_queue().head(), request);
  if (fault == Fault::kNone) fault = place_result(request, packet);
  if (fault != Fault::kNone) return qp_.failures().fail_send(fault);

  progress_.unacknowledged += 1;
  const uint32_t answered = progress_.unacknowledged.since(progress_.head_psn);
  if (answered >= packets_of(request.control())) {
    retire_head(request.control());
    acknowledge(progress_.unacknowledged);
  } else if (answered % kReadPartPackets == 0 &&
             progress_.next_psn().since(progress_.head_psn) >= answered) {
    --progress_.reads_and_atomics;
  }
  note_progress(1);
}

Fault Requester::place_result(const SendRequest& request, const wire::RocePacket& packet) {
  const WorkKind& kind = request.kind();
  const bool is_atomic_ack = packet.info->operation == Operation::kAtomicAck;
  if (!kind.awaits_response() || (kind.answer == wire::Answer::kOriginal) != is_atomic_ack) {
    return Fault::kBadResponse;
  }
  if (kind.answer == wire::Answer::kEmpty) return Fault::kNone;

  // A resumed READ may be answered with First or with Middle, so only the length is checked.
  const uint64_t offset =
      uint64_t{progress_.unacknowledged.since(progress_.head_psn)} * path_.mtu_bytes;
  const uint32_t length = std::min<uint64_t>(path_.mtu_bytes, request.control().length - offset);
  if (packet.payload.size() != (is_atomic_ack ? 0 : length)) return Fault::kBadResponse;
  Engine& engine = qp_.engine();
  Extents extents;
  if (!engine.keys().resolve_local(*qp_.pd(), request.list, offset, length, IBV_ACCESS_LOCAL_WRITE,
                                   extents)) {
    return Fault::kLocalKey;
  }

  const uint8_t* source = is_atomic_ack ? engine.dma().hold(packet.atomic_ack_eth().original.get())
                                        : engine.dma().source_for(packet, extents.all());
  engine.dma().scatter(extents.all(), source, engine.origin(qp_, Origin::Role::kResponseData, 0),
                       offset + length == request.control().length);
  return Fault::kNone;
}

}  // namespace urnic::transport
