// As much of an IP host as a RoCE port needs: routes, ARP, neighbour discovery and ping. For an
// address that the kernel has too, it only listens and leaves the answering to the kernel.
#pragma once

#include <vector>

#include "config/settings.h"
#include "dataplane/netstack/host_packets.h"
#include "dataplane/netstack/host_side.h"
#include "dataplane/netstack/neighbours.h"

namespace urnic::dataplane {

class HostStack {
 public:
  HostStack(HostSide& device, const config::DeviceSettings& settings);

  /// Takes the addresses, routes and static neighbours. True if the port's GIDs changed.
  bool configure(const config::DeviceSettings& settings);

  /// Those for which it answers, and not the kernel.
  [[nodiscard]] std::vector<wire::IpAddress> answered_addresses() const;

  // Each takes a frame that classify_for_host() has found to be of its kind.
  void handle_arp(const wire::Headers& headers);
  void handle_discovery(const wire::Headers& headers);
  void answer_echo(const wire::Headers& headers);

  /// How many leading bits of `address` its best route matches: 128 for one of the device's own.
  /// Nothing if no route leads there.
  [[nodiscard]] std::optional<unsigned> closeness(const wire::IpAddress& address) const;
  /// The device's closest address. Nothing if it has none of that family.
  [[nodiscard]] std::optional<wire::IpAddress> source_for(const wire::IpAddress& destination) const;
  /// The gateway for `destination`, or else itself. An address with no route is tried on the link.
  [[nodiscard]] wire::IpAddress next_hop(const wire::IpAddress& destination) const;

  /// The MAC of the next hop if it is known. If not, asks the network from `source`, though no
  /// more often than the neighbour table allows.
  std::optional<wire::MacAddress> resolve(const wire::IpAddress& source,
                                          const wire::IpAddress& destination,
                                          NeighbourTable::Use use = NeighbourTable::Use::kOnce);
  [[nodiscard]] const std::vector<config::Route>& routes() const { return routes_; }
  [[nodiscard]] std::vector<Neighbour> neighbours() const {
    return neighbours_.list(device_.clock.now());
  }

 private:
  [[nodiscard]] const config::Route* route_to(const wire::IpAddress& destination) const;
  void learn(const wire::IpAddress& address, const wire::MacAddress& mac, bool asks_for_us);
  [[nodiscard]] bool answers_for(const wire::IpAddress& address) const;
  void send_arp(uint16_t operation, const wire::MacAddress& to, const wire::IpAddress& source,
                const wire::IpAddress& target);
  void send_discovery(uint8_t type, uint32_t flags, const wire::MacAddress& to, wire::IpRoute route,
                      const wire::IpAddress& target);
  void send_icmp(const wire::MacAddress& to, const wire::IpRoute& route, uint8_t type,
                 wire::Bytes body);

  HostSide& device_;
  std::vector<config::Address> addresses_;
  std::vector<config::Route> routes_;  ///< the longest prefix first
  NeighbourTable neighbours_;
  std::vector<uint8_t> frame_;
};

}  // namespace urnic::dataplane
