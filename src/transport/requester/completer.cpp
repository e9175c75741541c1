// The part of the requester that hears the answers: ACKs, NAKs and results.

#include "transport/check/shadowed_buffer.h"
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
    retire_unsignalled(until);
    if (is_drained()) break;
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

/// Retires, with one update, the SENDs and WRITEs at the head that lie before `until` and need no
/// completion.
void Requester::retire_unsignalled(wire::Psn until) {
  if (!qp_.sender().completes_silently()) return;
  SendQueue& queue = qp_.send_queue();
  SendQueue::Position head = queue.head();
  const uint32_t covered = until.since(progress_.head_psn);
  uint32_t packets = 0;
  for (const uint32_t end = progress_.next.entry; head.entry != end;) {
    const abi::ControlSegment control = queue.control_at(head);
    const uint32_t with_entry = packets + path_.packets_for(control.length);
    if ((control.flags & IBV_SEND_SIGNALED) != 0 ||
        kind_of(control.opcode).answer != wire::Answer::kAck || with_entry > covered) {
      break;
    }
    packets = with_entry;
    head.step_over(control);
  }
  if (packets == 0) return;
  queue.pop_to(head);
  progress_.unacknowledged = progress_.head_psn += packets;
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

uint32_t Requester::continue_run(const wire::RocePacket& accepted, PacketRun& run) {
  const uint32_t mtu = path_.mtu_bytes;
  const uint32_t answered = progress_.unacknowledged.since(progress_.head_psn);
  SendRequest request;
  // The accepted packet must have been placed, and have left its READ at the head of the queue.
  if (accepted.info->operation != Operation::kReadResponse || accepted.info->aeth != 0 ||
      accepted.payload.size() != mtu || accepted.psn() + 1 != progress_.unacknowledged ||
      answered == 0 || qp_.send_queue().fetch(qp_.send_queue().head(), request) != Fault::kNone ||
      request.kind().answer != wire::Answer::kData || answered >= packets_of(request.control()) ||
      names_shadow(request)) {
    return 0;
  }
  // The last packet of the READ, and that of each part, are left to handle_result().
  const uint32_t most = std::min({run.size(), progress_.horizon.since(progress_.unacknowledged),
                                  packets_of(request.control()) - answered - 1,
                                  kReadPartPackets - answered % kReadPartPackets - 1});
  Engine& engine = qp_.engine();
  Extents extents;
  if (!engine.keys().resolve_local(*qp_.pd(), request.list, uint64_t{answered} * mtu, most * mtu,
                                   IBV_ACCESS_LOCAL_WRITE, extents) ||
      extents.all().size() != 1) {
    return 0;
  }
  DmaQueue& dma = engine.dma();
  uint32_t taken = 0;
  for (; taken != most && !run.empty(); ++taken) {
    const wire::RocePacket packet = run.front();
    if (packet.psn() != progress_.unacknowledged || !run.front_is_sound(dma.next_landing())) break;
    run.pop();
    const Extent destination = extents.all().front().part(taken * mtu, mtu);
    dma.write(destination, dma.source_for(packet, {&destination, 1}),
              engine.origin(qp_, Origin::Role::kResponseData, 0));
    progress_.unacknowledged += 1;
  }
  if (taken != 0) note_progress(taken);
  return taken;
}

/// For a READ or an atomic.
bool Requester::names_shadow(const SendRequest& request) const {
  return request.control().operand != 0 && qp_.check() != nullptr;
}

bool Requester::place_with_shadow(const SendRequest& request, const wire::RocePacket& packet,
                                  uint64_t offset, const Extents& extents) {
  Engine& engine = qp_.engine();
  const bool is_atomic_ack = packet.info->operation == Operation::kAtomicAck;
  const uint64_t original = is_atomic_ack ? packet.atomic_ack_eth().original.get() : 0;
  const wire::Bytes bytes =
      is_atomic_ack
          ? wire::bytes_of(original)
          : wire::Bytes(engine.dma().source_for(packet, extents.all()), packet.payload.size());
  const ShadowedBuffer buffer{qp_.check(), request.control().operand, *qp_.pd(), request.list};
  return buffer.place(
      engine, {offset, bytes, extents.all(), engine.origin(qp_, Origin::Role::kResponseData, 0),
               offset + bytes.size() == request.control().length});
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
  if (names_shadow(request)) [[unlikely]] {
    if (place_with_shadow(request, packet, offset, extents)) return Fault::kNone;
  }

  const uint8_t* source = is_atomic_ack ? engine.dma().hold(packet.atomic_ack_eth().original.get())
                                        : engine.dma().source_for(packet, extents.all());
  engine.dma().scatter(extents.all(), source, engine.origin(qp_, Origin::Role::kResponseData, 0),
                       offset + length == request.control().length);
  return Fault::kNone;
}

}  // namespace urnic::transport
