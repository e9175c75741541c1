// A device's QP1 and the services behind it, joined to the wire and to the neighbour table.
#pragma once

#include <list>

#include "config/settings.h"
#include "dataplane/netstack/groups.h"
#include "dataplane/netstack/host_stack.h"
#include "mad/cm/connection_manager.h"
#include "mad/performance.h"
#include "mad/sa/administrator.h"
#include "mad/sa/multicast.h"

namespace urnic::dataplane {

class Qp1 {
 public:
  /// Gets the MAC, or nothing if nobody answered.
  using Resolved = std::function<void(std::optional<wire::MacAddress>)>;

  Qp1(const config::DeviceSettings& settings, HostSide& device, HostStack& host, Groups& groups,
      std::function<transport::Counters()> all_counters);

  mad::Clock& clock() { return device_.clock; }
  mad::Agent& agent() { return agent_; }
  mad::ConnectionManager& connections() { return connections_; }
  [[nodiscard]] const mad::PerformanceAgent& performance() const { return performance_; }
  /// Null unless this device serves as the administrator.
  [[nodiscard]] const mad::Administrator* administrator() const {
    return administrator_ ? &*administrator_ : nullptr;
  }
  [[nodiscard]] std::optional<mad::Peer> administrator_peer() const;

  /// Takes a packet whose ICRC is right, and in which mad_defect() finds nothing.
  void handle(const wire::Headers& headers);

  [[nodiscard]] std::optional<unsigned> closeness(const wire::IpAddress& address) const {
    return host_.closeness(address);
  }
  [[nodiscard]] std::optional<wire::IpAddress> source_for(
      const wire::IpAddress& destination) const {
    return host_.source_for(destination);
  }
  /// Built from the broadcast group and the port's present MTU, with no query to the administrator.
  [[nodiscard]] mad::PathRecord path(const wire::IpAddress& source,
                                     const wire::IpAddress& destination) const;

  /// Calls `done` later, unless it is let go first. `done` may let go of it.
  [[nodiscard]] mad::Hold resolve(const wire::IpAddress& source, const wire::IpAddress& destination,
                                  mad::Time timeout, Resolved done);
  /// Subscribes to the group, with the QP if there is one, and then joins it. Throws abi::Error.
  [[nodiscard]] mad::Hold join(mad::MulticastClient::Join request,
                               std::optional<wire::Qpn> qp = {});

 private:
  struct Resolution;

  /// Tells the services the port's MTU, which changes with its interface's.
  void follow_mtu();
  void poll(Resolution& resolution, mad::Time pause);
  void transmit(const mad::Peer& peer, wire::Bytes mad);
  void put_on_wire(const mad::Peer& peer, const wire::MacAddress& mac, wire::Bytes mad);
  [[nodiscard]] std::vector<wire::IpAddress> known_addresses() const;

  const config::DeviceSettings& settings_;
  HostSide& device_;
  HostStack& host_;
  Groups& groups_;
  mad::BroadcastGroup broadcast_;
  wire::Psn psn_;
  std::list<mad::Hold> awaiting_mac_;
  mad::Agent agent_;
  mad::ConnectionManager connections_;
  mad::MulticastClient multicast_;
  mad::PerformanceAgent performance_;
  std::optional<mad::Administrator> administrator_;
};

}  // namespace urnic::dataplane
