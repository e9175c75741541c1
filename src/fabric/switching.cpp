// What a switch does with a frame, from its arrival until it leaves its queue.

#include "fabric/network.h"

namespace urnic::fabric {

void Network::switch_frame(PortId ingress, PacketPointer packet) {
  const NodeId node = ports_[ingress].node;
  packet->ingress = ingress;
  if (packet->destination == Packet::kEveryNic) {
    show(ingress, *packet, /*is_sent=*/false);
    return flood(node, *packet);
  }
  const std::optional<PortId> egress = routes_.next_hop(node, packet->destination, packet->hash);
  if (!egress) return drop(ingress, *packet, &PortCounters::drop_no_route);
  show(ingress, *packet, /*is_sent=*/false);
  if (!ports_[*egress].is_up) return drop(*egress, *packet, &PortCounters::drop_link_down);
  admit(*egress, std::move(packet));
}

void Network::flood(NodeId node, Packet& packet) {
  packet.finish();
  for (const PortId egress : layout_.nodes()[node].ports) {
    if (ports_[egress].is_up && routes_.floods_to(egress, packet.source)) {
      admit(egress, pool_.copy(packet));
    }
  }
}

void Network::admit(PortId egress, PacketPointer packet) {
  Port& ingress = ports_[packet->ingress];
  SharedBuffer& buffer = buffer_of(ingress.node);
  const unsigned priority = packet->priority_by(ingress.settings->trust);
  const bool has_pfc = (ingress.settings->pfc & wire::set_of(priority)) != 0;
  // A port has all the headroom that its link needs, but no headroom is enough for a peer that does
  // not stop. The peer may lack PFC, or may have put the frame in another priority.
  const SwitchSettings& peer = *ports_[peer_of(packet->ingress)].settings;
  const bool is_lossless = has_pfc && (peer.pfc & wire::set_of(priority)) != 0 &&
                           packet->priority_by(peer.trust) == priority;
  if (!is_lossless && !has_room(ports_[egress], priority, packet->length)) {
    return drop(egress, *packet, &PortCounters::drop_buffer_full);
  }

  SharedBuffer::Ingress& buffered = ingress.buffered[priority];
  if (is_lossless && ingress.pauses_out.is_pausing(priority)) {
    SharedBuffer::take_headroom(buffered, packet->length);
  } else {
    buffer.take(buffered, packet->length);
  }
  const PortId ingress_id = packet->ingress;
  enqueue(egress, priority, std::move(packet));
  if (has_pfc && !ingress.pauses_out.is_pausing(priority) && buffer.must_pause(buffered)) {
    ingress.pauses_out.pause(priority);
    plan_transmission(ingress_id);
  }
}

/// Senders with one rate would keep their phase for ever in an exact model, and the one whose
/// frames came just after each departure would take every free place. Real clocks drift and jitter.
/// In place of that, the end of a lossy queue is uncertain by a few frames.
bool Network::has_room(const Port& port, unsigned priority, uint32_t frame_bytes) {
  constexpr uint32_t kUncertainFrames = 4;
  const uint64_t depth = port.queues.bytes(priority);
  const uint64_t margin =
      random_() % (1 + std::min(depth, uint64_t{kUncertainFrames} * frame_bytes));
  return buffer_of(port.node).admits(depth, frame_bytes + margin);
}

void Network::release_buffer(const Packet& packet, unsigned priority) {
  Port& ingress = ports_[packet.ingress];
  SharedBuffer& buffer = buffer_of(ingress.node);
  SharedBuffer::Ingress& buffered = ingress.buffered[priority];
  buffer.release(buffered, packet.length);
  if (ingress.pauses_out.is_pausing(priority) && buffer.may_resume(buffered)) {
    ingress.pauses_out.resume(priority);
    plan_transmission(packet.ingress);
  }
}

/// It goes by the queue that the frame leaves behind, which is the freshest news for the sender.
void Network::mark_if_congested(Port& port, Packet& packet, unsigned priority) {
  const std::optional<EcnSettings>& ecn = port.settings->ecn;
  const uint64_t depth = port.queues.bytes(priority);
  if (!ecn || !packet.is_ecn_capable || depth <= ecn->min_bytes) return;
  if (depth <= ecn->max_bytes &&
      !happens(ecn->chance * static_cast<double>(depth - ecn->min_bytes) /
               static_cast<double>(ecn->max_bytes - ecn->min_bytes))) {
    return;
  }
  ++port.counters.ecn_marked;
  packet.mark_congestion();
}

}  // namespace urnic::fabric
