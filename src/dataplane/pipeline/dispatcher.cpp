#include "dataplane/pipeline/dispatcher.h"

#include <rte_mbuf.h>

#include "dataplane/links/offloads.h"
#include "transport/datagram.h"
#include "transport/queue_pair.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;
using transport::QueuePair;

/// Adds a frame that is to go the same way as `first`, and to be parsed and looked up anew.
void add_alone(Dispatcher::Burst& to, const Dispatcher::Pending& first, rte_mbuf* buffer) {
  rte_mbuf_refcnt_update(buffer, 1);
  to.buffers.push(buffer);
  Dispatcher::Pending& alone = to.pending.emplace_back(Dispatcher::Pending{
      first.frame, nullptr, nullptr, first.delivery, first.steered_by, /*is_recorded=*/true});
  alone.frame.buffer = buffer;
}

/// Moves the frames that `from` has yet to deliver to the end of `to`.
void move_undelivered(Dispatcher::Burst& from, Dispatcher::Burst& to) {
  if (!from.run->empty()) {
    const Dispatcher::Pending& first = from.pending[from.next - 1];
    for (rte_mbuf* buffer : from.followers_of(first).last(from.run->size())) {
      // It has been counted as offloaded, and must not be again.
      finish_frame(buffer);
      add_alone(to, first, buffer);
    }
    from.run->clear();
  }
  for (const Dispatcher::Pending& first : std::span(from.pending).subspan(from.next)) {
    add_alone(to, first, first.frame.buffer);
    for (rte_mbuf* buffer : from.followers_of(first)) add_alone(to, first, buffer);
  }
  from.pending.resize(from.next);
}

}  // namespace

Dispatcher::Burst::Burst() : parsed(kMaxParsed) { pending.reserve(size_t{2} * kBurst); }

/// For a queue pair that this lcore did not have a moment ago. Only a call can give it one.
bool Dispatcher::hand_over(const Frame& frame, const steering::Delivery& delivery,
                           SteeredBy steered_by) {
  const std::optional<uint8_t> owner = lane_.wiring.tables.qps.owner_of(value_of(delivery.qpn));
  if (owner) lane_.hand_over(*owner, frame, delivery, steered_by);
  return owner.has_value();
}

void Dispatcher::add_deliveries(const Frame& frame, const wire::Packet* packet,
                                const steering::Verdict& verdict) {
  if (verdict.dropped) lane_.count(Counter::kDropByRule);
  for (const steering::Delivery& delivery : verdict.deliveries) {
    if (add(frame, packet, delivery, SteeredBy::kRule)) continue;
    lane_.count(Counter::kRxSteeredPackets);
    lane_.count(Counter::kDropUnknownQp);
  }
}

void Dispatcher::take_handover(const Handover& handover) {
  keep(handover.buffer);
  burst_.pending.push_back(
      {{.buffer = handover.buffer, .is_local = handover.is_local, .is_looped = handover.is_looped},
       nullptr,
       nullptr,
       handover.delivery,
       handover.steered_by,
       /*is_recorded=*/true});
}

void Dispatcher::deliver() {
  transport::Engine& engine = lane_.engine;
  while (burst_.next != burst_.pending.size() || engine.has_kept_frames()) {
    if (engine.has_kept_frames()) [[unlikely]] {
      engine.deliver_kept_frames();
      continue;
    }
    const Pending& next = burst_.pending[burst_.next];
    QueuePair* qp = next.qp != nullptr ? next.qp : engine.find_qp(next.delivery.qpn);
    if (qp == nullptr) [[unlikely]] {
      ++burst_.next;
      pass_on(next);
    } else if (engine.join_burst(*qp)) [[likely]] {
      deliver_next(*qp);
    } else {
      engine.settle();
    }
  }
  burst_.pending.clear();
  burst_.next = 0;
}

/// For a frame whose queue pair has gone, or moved to another lcore, since it was steered.
void Dispatcher::pass_on(const Pending& pending) {
  if (!hand_over(pending.frame, pending.delivery, pending.steered_by) &&
      pending.steered_by != SteeredBy::kGroup)
    lane_.count(Counter::kDropUnknownQp);
}

void Dispatcher::deliver_next(QueuePair& qp) {
  Pending& next = burst_.pending[burst_.next];
  if (next.steered_by == SteeredBy::kRule && qp.setup().spread) {
    // An RSS QP only picks a work queue, which may be on another lcore.
    const auto pick = [&](const wire::Packet& packet) {
      return qp.setup().spread(packet).number();
    };
    next.delivery.qpn = next.packet != nullptr ? pick(*next.packet)
                                               : pick(wire::parse(bytes_in(next.frame.buffer)));
    next.qp = nullptr;
    return;
  }
  ++burst_.next;
  if (next.packet == nullptr) return deliver_unparsed(qp, next);
  deliver_to(qp, next, *next.packet);
}

void Dispatcher::deliver_unparsed(QueuePair& qp, const Pending& pending) {
  const wire::Packet packet = wire::parse(bytes_in(pending.frame.buffer));
  if (!pending.is_recorded || lane_.captures.empty()) return deliver_to(qp, pending, packet);

  std::optional<Counter>& drop = lane_.engine.counters().last_drop;
  const std::optional<Counter> earlier_drop = std::exchange(drop, std::nullopt);
  deliver_to(qp, pending, packet);
  if (drop) lane_.captures.record(packet, {.drop = drop});
  drop = earlier_drop;
}

/// `pending` is not used once the engine has the frame, since the list can grow while that is
/// suspended.
void Dispatcher::deliver_to(QueuePair& qp, const Pending& pending, const wire::Packet& packet) {
  const steering::Delivery& delivery = pending.delivery;
  if (pending.steered_by == SteeredBy::kQpNumber) [[likely]] {
    return deliver_run(qp, pending, packet.outer.roce);
  }
  if (is_own_frame(pending, qp, packet)) return;
  if (pending.steered_by == SteeredBy::kRule) lane_.count(Counter::kRxSteeredPackets);

  const wire::Headers& headers = delivery.decapsulate ? packet.inner : packet.outer;
  if (qp.type() == IBV_QPT_RAW_PACKET) {
    const bool checksums_hold = (!delivery.decapsulate && port_vouches_for(pending.frame.buffer)) ||
                                checksums_are_right(headers);
    transport::receive_frame(qp, {delivery.decapsulate ? packet.tunnel_payload : packet.frame,
                                  delivery.tag, checksums_hold});
  } else if (packet.outer.defect != wire::Defect::kNone) {
    lane_.count(counter_for(packet.outer.defect));
  } else if (!headers.is_roce()) {
    lane_.count(Counter::kDropWrongService);
  } else {
    deliver_run(qp, pending, headers.roce);
  }
}

void Dispatcher::deliver_run(QueuePair& qp, const Pending& pending, const wire::RocePacket& first) {
  transport::PacketRun& run = *burst_.run;
  uint32_t without_icrc = 0;
  uint32_t lent = 0;
  const auto add_member = [&](rte_mbuf* buffer) {
    const FrameSource& source = source_of(buffer);
    without_icrc += source.lacks_icrc ? 1 : 0;
    lent += source.lent_payload != nullptr ? 1 : 0;
    run.add({bytes_in(buffer).data(), source.lent_payload, source.lacks_icrc});
  };
  run.start(first, bytes_in(pending.frame.buffer).data());
  add_member(pending.frame.buffer);
  for (rte_mbuf* buffer : burst_.followers_of(pending)) add_member(buffer);
  lane_.count(Counter::kRxOffloadedPackets, without_icrc);
  lane_.count(Counter::kRxLentBytes, lent * first.payload.size());
  lane_.engine.handle_run(qp, run, pending.delivery.tag);
}

/// Whether the frame is one that the queue pair is not to hear, because of who sent it.
bool Dispatcher::is_own_frame(const Pending& pending, const QueuePair& qp,
                              const wire::Packet& packet) const {
  if (pending.steered_by == SteeredBy::kGroup) {
    const wire::RocePacket& roce = packet.outer.roce;
    return (qp.setup().flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) != 0 && roce.info->deth != 0 &&
           roce.deth().source_qp.get() == value_of(qp.number()) &&
           lane_.engine.port().has_address(roce.source());
  }
  // As on mlx5, the raw packet QPs of one context do not receive each other's frames. Each context
  // has an address space object of its own.
  return pending.frame.is_looped && qp.type() == IBV_QPT_RAW_PACKET &&
         source_of(pending.frame.buffer).raw_context == qp.pd()->space.get();
}

void Dispatcher::finish_burst() {
  // A burst that was suspended as it settled may have been given more frames.
  do {
    deliver();
    lane_.engine.settle();
  } while (!burst_.pending.empty() || lane_.engine.has_kept_frames());
  free_frames(burst_.buffers.all());
  burst_.buffers.forget(burst_.buffers.size());
}

void Dispatcher::copy_lent_payloads() {
  for (const Pending& first : std::span(burst_.pending).subspan(burst_.next)) {
    copy_lent_payload(first.frame.buffer);
    dataplane::copy_lent_payloads(burst_.followers_of(first));
  }
}

Dispatcher::Burst Dispatcher::suspend() {
  Burst fresh;
  move_undelivered(burst_, fresh);
  return std::exchange(burst_, std::move(fresh));
}

void Dispatcher::resume(Burst burst) {
  move_undelivered(burst_, burst);
  std::swap(burst_, burst);
}

}  // namespace urnic::dataplane
