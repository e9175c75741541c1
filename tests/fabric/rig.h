// A network with no transport behind its NICs. A test sends frames that it has built, and collects
// those that arrive.
#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "fabric/network.h"
#include "support/frames.h"

namespace urnic::test {

using namespace std::chrono_literals;
using fabric::NodeId;
using fabric::PortCounters;
using fabric::Time;

inline std::string mac_of(NodeId nic) { return fmt::format("02:00:00:00:01:{:02x}", nic); }

struct Shape {
  uint32_t payload_bytes = 1000;
  uint8_t traffic_class = 0;
  std::optional<uint8_t> pcp;
  uint16_t source_port = 0xc000;
  uint32_t qp = 0x20;
  bool is_ipv6 = false;
};

/// With IPv4 and no tag, a frame is this much longer than its payload, and takes this much more of
/// a link's time.
inline constexpr uint32_t kHeaderBytes = 58;
inline constexpr uint32_t kWireOverheadBytes = kHeaderBytes + 24;

/// A SEND, with zeros in place of its ICRC.
inline Frame send_to(const std::string& destination, const Shape& shape = {}) {
  const wire::Bth bth{.opcode = wire::make_opcode(wire::Service::kRc, wire::Code::kSendOnly),
                      .destination_qp = wire::Be24(shape.qp)};
  const Payload packet =
      datagram(udp(shape.source_port, wire::kRocePort,
                   behind(bth, Frame(shape.payload_bytes + wire::kIcrcBytes))),
               {ip(shape.is_ipv6 ? "2001:db8::1" : "192.0.2.1"),
                ip(shape.is_ipv6 ? "2001:db8::2" : "192.0.2.2"), shape.traffic_class});
  return ethernet(shape.pcp ? vlan(*shape.pcp << 13 | 1, packet) : packet, destination);
}

/// `leaves` switches with two hosts each, and each with a link to every spine.
inline fabric::Topology leaf_spine(unsigned leaves, unsigned spines) {
  fabric::Topology topology;
  for (unsigned leaf = 0; leaf < leaves; ++leaf) {
    fabric::SwitchSettings& one = topology.switches.emplace_back();
    one.name = fmt::format("leaf{}", leaf);
    one.hosts = {fmt::format("host{}", 2 * leaf), fmt::format("host{}", 2 * leaf + 1)};
    for (unsigned spine = 0; spine < spines; ++spine) {
      one.uplinks.push_back({fmt::format("spine{}", spine)});
    }
  }
  for (unsigned spine = 0; spine < spines; ++spine) {
    topology.switches.push_back({fmt::format("spine{}", spine)});
  }
  return topology;
}

class Rig : fabric::PortWatcher {
 public:
  struct Seen {
    Time time;
    Frame frame;
    bool is_sent = false;
    fabric::PortCounter drop = nullptr;
  };

  explicit Rig(const fabric::Topology& topology)
      : network(topology, macs_for(topology), this), arrived(topology.nics().size()) {}

  void send(NodeId from, const Frame& frame, unsigned count = 1) {
    for (unsigned i = 0; i < count; ++i) {
      fabric::PacketPointer packet = network.make_packet(frame.size());
      std::ranges::copy(frame, packet->bytes().begin());
      packet->lacks_icrc = wire::parse(frame).outer.is_roce();
      network.send(from, std::move(packet));
    }
  }
  void run_for(Time duration) {
    const Time end = network.now() + duration;
    while (const std::optional<NodeId> nic = network.run_until(end)) {
      while (const fabric::PacketPointer packet = network.receive(*nic)) {
        arrived[*nic].push_back({network.now(), finished_bytes(*packet)});
      }
    }
  }

  [[nodiscard]] fabric::PortId port(std::string_view name) const {
    return network.layout().find_port(name).value();
  }
  [[nodiscard]] PortCounters counters(std::string_view name) const {
    return network.status().ports[port(name)].counters;
  }
  void set_link_fault(std::string_view name, const fabric::Fault& fault) {
    network.set_link_fault(fabric::link_of(port(name)), fault);
  }
  void set_switch_fault(std::string_view name, const fabric::Fault& fault) {
    network.set_switch_fault(network.layout().find_node(name).value(), fault);
  }

  fabric::Network network;
  std::vector<std::vector<Seen>> arrived;  ///< by NIC
  std::vector<Seen> watched;

 private:
  static std::vector<wire::MacAddress> macs_for(const fabric::Topology& topology) {
    std::vector<wire::MacAddress> macs(topology.nics().size());
    for (NodeId nic = 0; nic < macs.size(); ++nic) macs[nic] = mac(mac_of(nic));
    return macs;
  }
  static Frame finished_bytes(fabric::Packet& packet) {
    packet.finish();
    return {packet.bytes().begin(), packet.bytes().end()};
  }
  void handle_frame(fabric::PortId /*port*/, fabric::Packet& packet, bool is_sent,
                    fabric::PortCounter drop) override {
    watched.push_back({network.now(), finished_bytes(packet), is_sent, drop});
  }
};

}  // namespace urnic::test
