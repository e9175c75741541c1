// As much of an IP host as a RoCE port needs: routes, ARP, neighbour discovery and ping. For an
// address that the kernel has too, it only listens and leaves the answering to the kernel.
#pragma once

#include <functional>
#include <vector>

#include "config/settings.h"
#include "dataplane/netstack/neighbours.h"
#include "transport/engine.h"

namespace urnic::dataplane {

class HostStack {
 public:
  using Send = std::function<void(wire::Bytes frame)>;

  /// The port, the time and the counters are the engine's.
  HostStack(transport::Engine& engine, const config::DeviceSettings& settings, Send send);

  /// Takes the addresses, routes and static neighbours. True if the port's GIDs changed.
  bool configure(const config::DeviceSettings& settings);

  /// Takes a sound frame for this port's MAC and VLAN. False if it is of no concern here.
  bool handle(const wire::Headers& headers);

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
    return neighbours_.list(engine_.now());
  }

 private:
  [[nodiscard]] const config::Route* route_to(const wire::IpAddress& destination) const;
  void learn(const wire::IpAddress& address, const wire::MacAddress& mac, bool asks_for_us);
  [[nodiscard]] bool answers_for(const wire::IpAddress& address) const;
  bool handle_arp(wire::Bytes body);
  bool handle_icmp(const wire::Headers& headers);
  bool handle_discovery(const wire::Headers& headers);
  bool answer_echo(const wire::Headers& headers, uint8_t reply_type);
  void send_arp(uint16_t operation, const wire::MacAddress& to, const wire::IpAddress& source,
                const wire::IpAddress& target);
  void send_discovery(uint8_t type, uint32_t flags, const wire::MacAddress& to, wire::IpRoute route,
                      const wire::IpAddress& target);
  void send_icmp(const wire::MacAddress& to, const wire::IpRoute& route, uint8_t type,
                 wire::Bytes body);

  transport::Engine& engine_;
  std::vector<config::Address> addresses_;
  std::vector<config::Route> routes_;  ///< the longest prefix first
  Send send_;
  NeighbourTable neighbours_;
  std::vector<uint8_t> frame_;
};

}  // namespace urnic::dataplane
