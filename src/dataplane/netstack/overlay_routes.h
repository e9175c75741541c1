// The master copy of a VXLAN segment's table. It ages the stations that the lcores report, and
// keeps the next hops resolved, on the underlay, for the remotes and for the stations that are sent
// to.
#pragma once

#include <map>

#include "dataplane/links/overlay.h"
#include "dataplane/netstack/host_stack.h"

namespace urnic::dataplane {

class OverlayRoutes {
 public:
  OverlayRoutes(std::vector<wire::IpAddress> remotes, HostStack& underlay)
      : remotes_(std::move(remotes)), underlay_(underlay) {}

  void handle_report(const StationReport& report, Time now);
  /// Null if the table is as it was at the last call. It may send ARP and NDP requests.
  const OverlayTable* refresh(Time now);

 private:
  struct Station {
    wire::IpAddress endpoint;
    Time last_seen;
    Time resolve_until{};
  };

  OverlayTable::Endpoint resolve(const wire::IpAddress& address);

  std::vector<wire::IpAddress> remotes_;
  HostStack& underlay_;
  std::map<decltype(wire::MacAddress::bytes), Station> stations_;
  OverlayTable table_;
};

}  // namespace urnic::dataplane
