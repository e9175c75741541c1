// The built-in Ethernet switch. A port is a pair of DPDK rings, and not an ethdev, of which DPDK
// has too few. It knows each port's MAC, floods all else, and pauses senders instead of dropping.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/links/link.h"
#include "wire/address.h"

namespace urnic::dataplane {

class Switch {
 public:
  /// The switch must outlive the port.
  std::unique_ptr<Link> add_port(const wire::MacAddress& mac);

  /// Moves on the frames that ports have sent. False if there were none.
  bool forward();

 private:
  struct Cable {
    wire::MacAddress mac;
    Ring from_device;
    Ring to_device;
  };

  [[nodiscard]] bool is_congested() const;
  void deliver(const Cable& sender, std::span<rte_mbuf*> frames);

  std::vector<Cable> cables_;
  size_t first_ = 0;  ///< rotates, so that a pause does not always fall on the same senders
};

}  // namespace urnic::dataplane
