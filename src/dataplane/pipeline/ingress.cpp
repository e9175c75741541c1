// A device's receiving side: where each frame goes, and the counter for each that goes nowhere.

#include <rte_mbuf.h>

#include "dataplane/device.h"
#include "wire/icrc.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;

/// A tag with VLAN 0 only carries a priority.
bool is_in_vlan(const wire::Headers& headers, std::optional<uint16_t> vlan) {
  return headers.vlan_count <= 1 &&
         (headers.vlan != nullptr ? headers.vlan->id() : 0) == vlan.value_or(0);
}

/// Reads the port even if the UDP length is wrong.
bool is_to_roce_port(const wire::Headers& headers) {
  wire::Bytes rest = headers.ip_payload;
  const auto* udp = wire::take<wire::UdpHeader>(rest);
  return headers.protocol == wire::kProtocolUdp && !headers.fragment && udp != nullptr &&
         udp->destination_port.get() == wire::kRocePort;
}

/// A frame beyond the MTU seems damaged because af_packet has cut it short. On a kernel interface
/// most of them are the kernel's own traffic, which it has joined from segments or fragments.
Counter counter_for_defect(const wire::Packet& packet, const config::DeviceSettings& settings) {
  if (packet.frame.size() <= settings.mtu + sizeof(wire::EthernetHeader) + sizeof(wire::VlanTag)) {
    return counter_for(packet.outer.defect);
  }
  const bool is_for_kernel = !settings.interface.empty() && !is_to_roce_port(packet.outer);
  return is_for_kernel ? Counter::kDropUnclaimed : Counter::kDropTooLong;
}

}  // namespace

/// Frames wait in the link, rather than being lost, while what they are bound for is full.
bool Device::can_take_burst() const {
  return std::ranges::all_of(other_lanes(), &Lane::has_room_for_burst) &&
         std::ranges::all_of(overlays_,
                             [](const auto& item) { return item.second->has_room_for_burst(); });
}

bool Device::receive() {
  is_backed_up_ = !can_take_burst();
  if (is_backed_up_) return false;
  const bool had_held = !held_received_.empty() && release_held(false);
  if (had_held) finish_admitting();
  const bool had_looped = !looped_.empty();
  if (had_looped) {
    count(Counter::kLoopbackPackets, looped_.size());
    std::swap(looped_, replaying_);
    receive_burst(replaying_, true);
    replaying_.clear();
  }
  std::array<rte_mbuf*, kBurst> frames;
  const std::span received(frames.data(), link_->receive(frames));
  if (received.empty()) return had_held || had_looped;
  last_traffic_ = engine_.now();
  if (!is_switched_on_) {
    for (rte_mbuf* frame : received) drop({frame}, false, Counter::kDropPortDown);
    return true;
  }
  count(Counter::kRxPackets, received.size());
  size_t whole = 0;
  for (rte_mbuf* frame : received) {
    count(Counter::kRxBytes, frame->pkt_len);
    if (rte_pktmbuf_mtod(frame, const wire::MacAddress*)->is_group()) count(Counter::kRxMulticast);
    // Some drivers chain buffers unasked, and all that follows reads only the first.
    if (frame->nb_segs == 1) [[likely]] {
      received[whole++] = frame;
    } else {
      drop({frame}, false, Counter::kDropTooLong);
    }
  }
  receive_burst(received.first(whole), false);
  return true;
}

void Device::receive_burst(std::span<rte_mbuf*> frames, bool is_looped) {
  const auto own_sender = [&](const rte_mbuf* frame) { return is_looped ? sender_of(frame) : 0; };
  if (flows_.faults().watch(false) || !captures_.empty()) {
    const bool is_local = is_looped || settings_.is_on_switch();
    for (rte_mbuf* frame : frames) {
      run_gauntlet({.frame = frame, .is_local = is_local, .sender = own_sender(frame)}, false);
    }
    return finish_admitting();
  }
  if (flows_.empty()) {
    for (rte_mbuf* frame : frames) {
      if (const auto drop = offer_to_device({frame, wire::parse(bytes_in(frame))}, 0)) count(*drop);
    }
  } else {
    if (parsed_.size() < frames.size()) parsed_.resize(frames.size());
    // In place, since a copy would have to wait for the parser's small stores.
    for (size_t i = 0; i < frames.size(); ++i) {
      new (&parsed_[i]) wire::Packet(wire::parse(bytes_in(frames[i])));
    }
    const std::span<const wire::Packet> packets(parsed_.data(), frames.size());
    flows_.steer_burst(packets, [&](const wire::Packet& packet, const steering::Verdict& verdict) {
      rte_mbuf* frame = frames[&packet - parsed_.data()];
      follow_verdict({frame, packet, own_sender(frame)}, verdict);
    });
  }
  settle();
  rte_pktmbuf_free_bulk(frames.data(), frames.size());
}

/// Receives one frame, and tells the captures what became of it.
void Device::admit(const Traveller& traveller) {
  const wire::Packet packet = wire::parse(bytes_in(traveller.frame));
  captures_.begin_arrival(packet, traveller.scars, traveller.is_local);
  engine_.counters().last_drop.reset();
  follow_verdict({traveller.frame, packet, traveller.sender}, flows_.steer(packet));
  captures_.end_arrival(packet, engine_.counters().last_drop);
  admitted_.push_back(traveller.frame);
  if (admitted_.size() == kBurst) finish_admitting();
}

void Device::finish_admitting() {
  settle();
  rte_pktmbuf_free_bulk(admitted_.data(), admitted_.size());
  admitted_.clear();
}

void Device::record_casualties() {
  for (const auto& lane : other_lanes()) {
    while (const std::optional<Lane::Casualty> casualty = lane->take_casualty()) {
      captures_.record(wire::parse(bytes_in(casualty->frame)), {.drop = casualty->reason});
      rte_pktmbuf_free(casualty->frame);
    }
  }
}

void Device::settle() {
  for (const auto& lane : other_lanes()) lane->wake_if_handed();
  engine_.settle();
}

void Device::follow_verdict(const Arrival& arrival, const steering::Verdict& verdict) {
  deliver(arrival, verdict);
  if (verdict.claimed) return;
  const std::optional<Counter> drop = offer_to_device(arrival, verdict.transport_tag);
  if (!drop) return;
  const steering::Verdict& last_resort = flows_.steer_unclaimed(arrival.packet);
  deliver(arrival, last_resort);
  if (!last_resort.claimed) count(*drop);
}

/// Takes a frame that no rule has claimed, or says why it is not for this device.
std::optional<Counter> Device::offer_to_device(const Arrival& arrival, uint32_t flow_tag) {
  const wire::Headers& headers = arrival.packet.outer;
  if (headers.ethernet == nullptr) return Counter::kDropTruncated;
  const wire::MacAddress& destination = headers.ethernet->destination;
  if (destination != settings_.mac && !destination.is_group()) return Counter::kDropOtherMac;
  if (!is_in_vlan(headers, settings_.vlan)) return Counter::kDropOtherVlan;
  if (headers.defect != wire::Defect::kNone) return counter_for_defect(arrival.packet, settings_);
  return headers.is_roce() ? offer_to_transport(arrival, flow_tag) : offer_to_host(arrival.packet);
}

std::optional<Counter> Device::offer_to_transport(const Arrival& arrival, uint32_t flow_tag) {
  const wire::Headers& headers = arrival.packet.outer;
  const wire::Qpn number = headers.roce.destination_qp();
  if (number == wire::kMulticastQpn) {
    if (!management_.groups().has(headers.destination())) return Counter::kDropOtherAddress;
    management_.groups().for_each_receiver(headers.roce, [&](transport::QueuePair& qp) {
      pass_to(qp, arrival, {qp.number(), flow_tag});
    });
    return std::nullopt;
  }
  if (!engine_.port().has_address(headers.destination())) return Counter::kDropOtherAddress;
  transport::QueuePair* qp = engine_.qps().find(value_of(number));
  if (qp != nullptr && qp->type() != IBV_QPT_RAW_PACKET) {
    pass_to(*qp, arrival, {number, flow_tag});
    return std::nullopt;
  }
  if (!wire::icrc_is_valid(headers.roce.datagram)) return Counter::kDropBadIcrc;
  count(Counter::kRxRocePackets);
  if (number == mad::kQp1) {
    management_.handle(headers);
  } else {
    count(qp == nullptr ? Counter::kDropUnknownQp : Counter::kDropWrongService);
  }
  return std::nullopt;
}

std::optional<Counter> Device::offer_to_host(const wire::Packet& packet) {
  const wire::Headers& headers = packet.outer;
  if (packet.vxlan != nullptr && packet.inner.ethernet != nullptr &&
      engine_.port().has_address(headers.destination())) {
    if (const auto found = overlays_.find(packet.vxlan->vni.get()); found != overlays_.end()) {
      if (!found->second->accept(packet)) count(Counter::kDropRxOverflow);
      return std::nullopt;
    }
  }
  bool taken =
      host_.handle(headers) || (headers.is_ip() && management_.groups().handle_query(headers));
  if (tap_) taken |= tap_->write(headers);
  return taken ? std::nullopt : std::optional(Counter::kDropUnclaimed);
}

void Device::deliver(const Arrival& arrival, const steering::Verdict& verdict) {
  if (verdict.dropped) count(Counter::kDropByRule);
  for (const steering::Delivery& delivery : verdict.deliveries) {
    transport::QueuePair* qp = engine_.qps().find(value_of(delivery.qpn));
    if (qp != nullptr && is_own_frame(arrival, *qp)) continue;
    count(Counter::kRxSteeredPackets);
    if (qp != nullptr) {
      pass_to(*qp, arrival, delivery);
    } else {
      count(Counter::kDropUnknownQp);
    }
  }
}

/// As on mlx5, the raw packet QPs of one context do not receive each other's frames. Each context
/// has an address space object of its own.
bool Device::is_own_frame(const Arrival& arrival, const transport::QueuePair& qp) const {
  if (arrival.sender == 0 || qp.type() != IBV_QPT_RAW_PACKET) return false;
  const transport::QueuePair* sender = engine_.qps().find(arrival.sender);
  return sender != nullptr && sender->type() == IBV_QPT_RAW_PACKET &&
         sender->pd()->space == qp.pd()->space;
}

void Device::pass_to(transport::QueuePair& qp, const Arrival& arrival,
                     const steering::Delivery& delivery) {
  if (&qp.engine() == &engine_)
    return lane(0).deliver(qp, arrival.buffer, arrival.packet, delivery);
  for (const auto& lane : other_lanes()) {
    if (&lane->engine() != &qp.engine()) continue;
    if (!lane->hand_over(arrival.buffer, delivery, !captures_.empty()))
      count(Counter::kDropRxOverflow);
  }
}

}  // namespace urnic::dataplane
