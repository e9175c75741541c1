// What the transport knows of its port: addresses and sizes.
#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <vector>

#include "abi/work_queue.h"
#include "wire/route.h"

namespace urnic::transport {

constexpr uint32_t bytes_of(ibv_mtu mtu) { return 128U << mtu; }

struct Port {
  wire::MacAddress mac{};
  std::optional<uint16_t> vlan;
  uint16_t ethernet_mtu = 1500;
  /// An address keeps its index, so one that has gone leaves a zero behind. The first never goes.
  std::vector<wire::IpAddress> gids;
  // For packets whose program leaves these zero.
  uint8_t default_dscp = 0;
  uint8_t default_priority = 0;

  /// The largest path MTU whose packets fit the Ethernet MTU.
  [[nodiscard]] ibv_mtu active_mtu() const;
  [[nodiscard]] uint32_t max_frame_bytes() const {
    return ethernet_mtu + sizeof(wire::EthernetHeader) + sizeof(wire::VlanTag);
  }
  [[nodiscard]] bool has_address(wire::IpAddress address) const {
    for (const wire::IpAddress& gid : gids) {
      if (gid == address) return address != wire::IpAddress{};
    }
    return false;
  }
  [[nodiscard]] bool has_gid(size_t index) const {
    return index < gids.size() && gids[index] != wire::IpAddress{};
  }
  /// The GIDs that are in use.
  [[nodiscard]] std::vector<wire::IpAddress> addresses() const;
  /// Makes these the GIDs after the first, as far as they fit. False if nothing changed.
  bool set_addresses(const std::vector<wire::IpAddress>& wanted);
  [[nodiscard]] uint8_t traffic_class_for(uint8_t requested) const {
    return requested >> 2 != 0 ? requested : requested | default_dscp << 2;
  }
  [[nodiscard]] wire::LinkRoute link_to(const wire::MacAddress& destination,
                                        uint8_t priority = 0) const;

  /// Everything but the MAC, and the UDP port if there is no flow label. Throws abi::Error if the
  /// address cannot be used on this port.
  [[nodiscard]] abi::AddressVector vector_for(const ibv_ah_attr& address) const;
  /// Nothing if the vector's source GID is missing or of the other family.
  [[nodiscard]] std::optional<wire::RoceRoute> route_for(const abi::AddressVector& vector) const;
};

}  // namespace urnic::transport
