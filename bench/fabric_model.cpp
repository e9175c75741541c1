// How fast one core runs the model of a fabric: 64 hosts on eight leaves and four spines, with PFC
// and ECN. Every host sends full packets to every other as fast as its link takes them, so the
// uplinks are overloaded. Each frame is copied in, as the daemon does. Prints millions of
// packet-hops a second.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "fabric/network.h"
#include "program.h"
#include "wire/route.h"

namespace bench {
namespace {

namespace fabric = urnic::fabric;
namespace wire = urnic::wire;

constexpr uint8_t kLeaves = 8;
constexpr uint8_t kSpines = 4;
constexpr uint8_t kHosts = 64;
constexpr size_t kPayloadBytes = 4096;

fabric::Topology leaf_spine() {
  fabric::Topology topology;
  for (unsigned index = 0; index < kLeaves + kSpines; ++index) {
    topology.switches.push_back({.name = "switch" + std::to_string(index),
                                 .pfc = wire::kAllPriorities,
                                 .ecn = fabric::EcnSettings{}});
  }
  for (unsigned host = 0; host < kHosts; ++host) {
    topology.switches[host % kLeaves].hosts.push_back("host" + std::to_string(host));
  }
  for (unsigned link = 0; link < kLeaves * kSpines; ++link) {
    topology.switches[link / kSpines].uplinks.push_back(
        {topology.switches[kLeaves + link % kSpines].name});
  }
  return topology;
}

wire::MacAddress mac_of(uint8_t host) { return {{2, 0, 0, 0, 0, host}}; }

class AllToAll {
 public:
  AllToAll() : network_(leaf_spine(), macs()) {
    for (uint8_t from = 0; from < kHosts; ++from) {
      for (uint8_t step = 1; step < kHosts; ++step) {
        const uint8_t to = (from + step) % kHosts;
        routes_[from].emplace_back(
            wire::LinkRoute{mac_of(from), mac_of(to)},
            wire::IpRoute{wire::IpAddress::from_ipv4({198, 18, 0, from}),
                          wire::IpAddress::from_ipv4({198, 18, 0, to}), wire::kEcnCapable},
            0xc000);
      }
      network_.wake_nic_at(from, {});
    }
  }

  /// Returns how many times a packet has crossed a link meanwhile.
  uint64_t run_for(fabric::Time duration) {
    const fabric::Time end = network_.now() + duration;
    while (const std::optional<fabric::NodeId> nic = network_.run_until(end)) {
      while (network_.receive(*nic)) continue;
      while (network_.backlogged(*nic) == 0) send(*nic);
    }
    uint64_t hops = 0;
    for (const fabric::PortStatus& port : network_.status().ports) {
      if (port.counters.drops() != 0) fail("go on", "a lossless fabric has dropped a packet");
      hops += port.counters.rx_packets;
    }
    return hops - std::exchange(hops_, hops);
  }

 private:
  static std::vector<wire::MacAddress> macs() {
    std::vector<wire::MacAddress> all(kHosts);
    for (uint8_t host = 0; host < kHosts; ++host) all[host] = mac_of(host);
    return all;
  }

  void send(fabric::NodeId nic) {
    constexpr size_t kBodyBytes = sizeof(wire::Bth) + kPayloadBytes + wire::kIcrcBytes;
    const wire::RoceRoute& route = routes_[nic][sent_[nic]++ % (kHosts - 1)];
    fabric::PacketPointer packet = network_.make_packet(route.size() + kBodyBytes);
    uint8_t* cursor = route.stamp(packet->bytes().data(), kBodyBytes);
    wire::put(cursor,
              wire::Bth{.opcode = wire::make_opcode(wire::Service::kRc, wire::Code::kSendOnly),
                        .destination_qp = wire::Be24(0x20)});
    wire::put_bytes(cursor, payload_);
    network_.send(nic, std::move(packet));
  }

  fabric::Network network_;
  std::array<std::vector<wire::RoceRoute>, kHosts> routes_;
  std::array<size_t, kHosts> sent_{};
  std::array<uint8_t, kPayloadBytes> payload_{};
  uint64_t hops_ = 0;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const double seconds = bench::positive_argument(argc, argv, "SECONDS");
  bench::AllToAll traffic;
  const double rate =
      bench::rate_of(seconds, [&] { return traffic.run_for(std::chrono::microseconds(200)); });
  std::printf("rate %.3f\n", rate / 1e6);
}
