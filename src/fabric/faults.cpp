// How the faults of links and switches change a fabric's ports and routes.

#include <utility>

#include "fabric/network.h"

namespace urnic::fabric {

void Network::set_link_fault(size_t link, const Fault& fault) {
  if (std::exchange(link_faults_[link], fault) == fault) return;
  recorder_.note_fault({.time = now_, .subject = static_cast<uint32_t>(link), .fault = fault});
  apply_faults();
}

void Network::set_switch_fault(NodeId node, const Fault& fault) {
  if (std::exchange(node_faults_[node], fault) == fault) return;
  recorder_.note_fault({.time = now_, .is_switch = true, .subject = node, .fault = fault});
  apply_faults();
}

void Network::apply_faults() {
  for (PortId id = 0; id < ports_.size(); ++id) apply_faults_to(id);
  for (PortId id = 0; id < ports_.size(); ++id) {
    if (!ports_[id].is_up) lose_frames(id);
    plan_transmission(id);
  }
  routes_.update([&](PortId id) { return ports_[id].is_up; });
}

void Network::apply_faults_to(PortId id) {
  Port& port = ports_[id];
  const double earlier_rate = port.link.rate_gbps;
  port.is_up = true;
  port.link = layout_.ports()[id].link;
  port.loss = 0;
  for (const Fault& fault :
       {link_faults_[link_of(id)], node_faults_[port.node], node_faults_[layout_.neighbour(id)]}) {
    port.is_up &= !fault.is_down;
    if (fault.rate_gbps) port.link.rate_gbps = std::min(port.link.rate_gbps, *fault.rate_gbps);
    port.link.delay += fault.added_delay;
    port.loss += (1 - port.loss) * fault.loss;
  }
  if (port.link.rate_gbps != earlier_rate) port.pauses_out.renew();
  if (port.is_up) return hasten_frames(id, std::min(earlier_rate / port.link.rate_gbps, 1.0));
  port.transmitter.shorten(0, now_);
  port.pauses_out = {};
  port.pauses_in.resume_all(now_);
}

/// The frames on a link that has become faster or shorter must not hold up those behind them, least
/// of all a pause, while the peer already sends at the new rate.
void Network::hasten_frames(PortId id, double share_of_time) {
  Port& port = ports_[id];
  port.transmitter.shorten(share_of_time, now_);
  if (port.on_link.empty()) return;
  port.on_link.limit_arrivals(std::max(now_, port.transmitter.free_at()) + port.link.delay);
  timetable_.set(arrival_event(id), port.on_link.front().arrives_at);
}

/// Those that wait for the port, and those that it has put on its link.
void Network::lose_frames(PortId id) {
  Port& port = ports_[id];
  while (port.queues.waiting() != 0) {
    const PacketPointer packet = dequeue(id, std::countr_zero(port.queues.waiting()));
    drop(id, *packet, &PortCounters::drop_link_down);
  }
  while (const PacketPointer packet = port.on_link.pop()) {
    if (!packet->is_pause && !packet->is_lost) drop(id, *packet, &PortCounters::drop_link_down);
  }
  timetable_.set(arrival_event(id), kNever);
}

}  // namespace urnic::fabric
