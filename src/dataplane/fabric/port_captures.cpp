#include "dataplane/fabric/port_captures.h"

namespace urnic::dataplane {
namespace {

/// A capture gives the reason for a drop as a device's counter.
std::optional<transport::Counter> device_counter_for(fabric::PortCounter drop) {
  using fabric::PortCounters;
  using enum transport::Counter;
  if (drop == nullptr) return std::nullopt;
  if (drop == &PortCounters::drop_buffer_full) return kDropTxOverflow;
  if (drop == &PortCounters::drop_link_down) return kDropPortDown;
  return drop == &PortCounters::drop_by_fault ? kDropByFault : kDropNoNeighbour;
}

}  // namespace

void PortCaptures::attach(fabric::PortId port, Recorder& recorder, uint8_t interface) {
  by_port_.try_emplace(port, counters_, 0, clock_).first->second.attach(recorder, interface);
}

uint64_t PortCaptures::detach(fabric::PortId port, Recorder& recorder) {
  return by_port_.at(port).detach(recorder);
}

size_t PortCaptures::count(fabric::PortId port) const {
  const auto found = by_port_.find(port);
  return found != by_port_.end() ? found->second.size() : 0;
}

void PortCaptures::handle_frame(fabric::PortId port, fabric::Packet& packet, bool is_sent,
                                fabric::PortCounter drop) {
  packet.finish();
  by_port_.at(port).record(wire::parse(packet.bytes()),
                           {.is_sent = is_sent, .drop = device_counter_for(drop)});
}

}  // namespace urnic::dataplane
