#include "fabric/network.h"

#include <algorithm>
#include <cstring>

namespace urnic::fabric {
namespace {

uint64_t number_of(const wire::MacAddress& mac) {
  uint64_t number = 0;
  std::memcpy(&number, mac.bytes.data(), mac.bytes.size());
  return number;
}

/// The source of the pause frames of a switch's port.
wire::MacAddress mac_of(PortId port) {
  return {{0x02, 0x77, 0, 0, static_cast<uint8_t>(port >> 8), static_cast<uint8_t>(port)}};
}

}  // namespace

Network::Network(Topology topology, std::span<const wire::MacAddress> macs, PortWatcher* watcher)
    : layout_(std::move(topology)),
      watcher_(watcher),
      ports_(layout_.ports().size()),
      arrived_(layout_.nics().size()),
      link_faults_(ports_.size() / 2),
      node_faults_(layout_.nodes().size()),
      timetable_(nic_event(layout_.nics().size())),
      random_(layout_.topology().seed) {
  for (NodeId nic = 0; nic < macs.size(); ++nic)
    nics_by_mac_.emplace_back(number_of(macs[nic]), nic);
  std::ranges::sort(nics_by_mac_);
  for (const SwitchSettings& one : layout_.topology().switches) {
    buffers_.emplace_back(one.buffer_bytes);
  }
  for (PortId id = 0; id < ports_.size(); ++id) {
    Port& port = ports_[id];
    port.node = layout_.ports()[id].node;
    port.settings = &layout_.switch_settings(port.node);
    port.link = layout_.ports()[id].link;
  }
}

std::optional<NodeId> Network::run_until(Time limit) {
  while (next_event() <= limit) {
    const auto [time, source] = timetable_.first();
    advance_to(time);
    if (source >= nic_event(0)) {
      timetable_.set(source, kNever);
      return source - nic_event(0);
    }
    if (source >= arrival_event(0)) {
      deliver(source - arrival_event(0));
    } else {
      transmit(source);
    }
  }
  advance_to(limit);
  return std::nullopt;
}

void Network::advance_to(Time time) {
  if (time <= now_) return;
  if (has_frames()) time_busy_ += time - now_;
  recorder_.advance_to(time);
  now_ = time;
}

NodeId Network::nic_with(const wire::MacAddress& mac) const {
  const uint64_t number = number_of(mac);
  const auto found = std::ranges::lower_bound(nics_by_mac_, std::pair(number, NodeId{0}));
  return found != nics_by_mac_.end() && found->first == number ? found->second : Packet::kEveryNic;
}

void Network::send(NodeId nic, PacketPointer packet) {
  const wire::Headers headers = wire::parse(packet->bytes()).outer;
  packet->describe(headers);
  packet->source = nic;
  packet->destination = nic_with(headers.ethernet->destination);
  const PortId id = port_of_nic(nic);
  const uint8_t priority = packet->priority_by(ports_[id].settings->trust);
  if (headers.is_roce()) recorder_.note_entry(*packet, headers.roce, priority, now_);
  if (!ports_[id].is_up) return drop(id, *packet, &PortCounters::drop_link_down);
  enqueue(id, priority, std::move(packet));
}

void Network::enqueue(PortId id, unsigned priority, PacketPointer packet) {
  Port& port = ports_[id];
  const bool was_ready = port.ready() != 0;
  port.queues.push(priority, std::move(packet));
  if (port.transmitter.free_at() <= now_) {
    transmit(id);
  } else if (!was_ready) {
    plan_transmission(id);
  }
  port.peak_queue_bytes = std::max(port.peak_queue_bytes, port.queues.bytes());
  port.peak_queue_bytes_in_step = std::max(port.peak_queue_bytes_in_step, port.queues.bytes());
}

void Network::plan_transmission(PortId id) {
  const Port& port = ports_[id];
  const Time wanted = port.ready() != 0 ? now_ : std::max(now_, port.pauses_out.frame_due());
  timetable_.set(transmit_event(id), std::min(std::max(wanted, port.transmitter.free_at()),
                                              port.pauses_in.next_expiry()));
}

/// Sends the port's next frame, if it has one and its link is free.
void Network::transmit(PortId id) {
  Port& port = ports_[id];
  if (port.pauses_in.next_expiry() <= now_) port.pauses_in.expire(now_);
  const bool is_free = port.transmitter.free_at() <= now_;
  if (is_free && port.pauses_out.frame_due() <= now_) {
    transmit_pause(id);
  } else if (is_free && port.ready() != 0) {
    transmit_frame(id, port.queues.choose(port.ready()));
  }
  plan_transmission(id);
}

void Network::transmit_pause(PortId id) {
  Port& port = ports_[id];
  if (port.pauses_out.is_pausing()) ++port.counters.tx_pause_frames;
  put_on_link(id, port.pauses_out.make_frame(pool_, mac_of(id), now_, port.link.rate_gbps));
}

void Network::transmit_frame(PortId id, unsigned priority) {
  Port& port = ports_[id];
  PacketPointer packet = dequeue(id, priority);
  if (layout_.is_nic(port.node)) {
    packet->sent_at = now_;
  } else {
    mark_if_congested(port, *packet, priority);
  }
  ++port.counters.tx_packets;
  port.counters.tx_bytes += packet->length;
  ++port.sent_by_priority[priority];
  put_on_link(id, std::move(packet));
}

PacketPointer Network::dequeue(PortId id, unsigned priority) {
  Port& port = ports_[id];
  PacketPointer packet = port.queues.pop(priority);
  if (!layout_.is_nic(port.node)) {
    release_buffer(*packet, priority);
  } else if (port.queues.bytes(priority) == 0) {
    wake_nic_at(port.node, now_);
  }
  return packet;
}

void Network::put_on_link(PortId id, PacketPointer packet) {
  Port& port = ports_[id];
  port.transmitter.send(packet->bytes_on_wire(), port.link.rate_gbps, now_);
  packet->arrives_at = port.transmitter.free_at() + port.link.delay;
  packet->is_lost = port.loss != 0 && !packet->is_pause && happens(port.loss);
  if (packet->is_lost) {
    drop(id, *packet, &PortCounters::drop_by_fault);
  } else {
    show(id, *packet, /*is_sent=*/true);
  }
  if (port.on_link.empty()) timetable_.set(arrival_event(id), packet->arrives_at);
  port.on_link.push(std::move(packet));
}

/// Gives the oldest frame on a link to the port at its far end.
void Network::deliver(PortId sender) {
  PacketQueue& on_link = ports_[sender].on_link;
  PacketPointer packet = on_link.pop();
  timetable_.set(arrival_event(sender), on_link.empty() ? kNever : on_link.front().arrives_at);
  if (packet->is_lost) return;

  const PortId id = peer_of(sender);
  Port& port = ports_[id];
  if (packet->is_pause) return receive_pause(id, *packet);
  ++port.counters.rx_packets;
  port.counters.rx_bytes += packet->length;
  if (!layout_.is_nic(port.node)) return switch_frame(id, std::move(packet));
  show(id, *packet, /*is_sent=*/false);
  recorder_.note_arrival(*packet, now_);
  arrived_[port.node].push(std::move(packet));
  wake_nic_at(port.node, now_);
}

void Network::receive_pause(PortId id, Packet& packet) {
  Port& port = ports_[id];
  show(id, packet, /*is_sent=*/false);
  if (port.pauses_in.handle_frame(packet.bytes(), port.settings->pfc, now_, port.link.rate_gbps)) {
    ++port.counters.rx_pause_frames;
  }
  plan_transmission(id);
}

void Network::drop(PortId id, Packet& packet, PortCounter reason) {
  ++(ports_[id].counters.*reason);
  recorder_.note_drop(packet);
  show(id, packet, /*is_sent=*/reason != &PortCounters::drop_no_route, reason);
}

Status Network::status() const {
  Status status{.now = now_, .link_faults = link_faults_, .node_faults = node_faults_};
  for (const Port& port : ports_) {
    PortStatus& one =
        status.ports.emplace_back(PortStatus{.is_up = port.is_up,
                                             .link = port.link,
                                             .counters = port.counters_at(now_),
                                             .tx_packets = port.sent_by_priority,
                                             .peak_queue_bytes = port.peak_queue_bytes,
                                             .paused = port.pauses_in.paused()});
    for (unsigned priority = 0; priority < wire::kPriorities; ++priority) {
      one.queue_bytes[priority] = port.queues.bytes(priority);
    }
  }
  return status;
}

}  // namespace urnic::fabric
