// Building the headers in front of a packet: Ethernet, VLAN, IP and, for RoCE, UDP.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "wire/net_headers.h"
#include "wire/priority.h"
#include "wire/psn.h"

namespace urnic::wire {

inline constexpr uint8_t kDefaultHopLimit = 64;

struct LinkRoute {
  MacAddress source;
  MacAddress destination;
  std::optional<uint16_t> vlan;  ///< the whole tag control field, priority included
};

/// Both addresses must be of the same family.
struct IpRoute {
  IpAddress source;
  IpAddress destination;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = kDefaultHopLimit;
  uint32_t flow_label = 0;

  [[nodiscard]] uint16_t ether_type() const {
    return source.is_ipv4() ? kEtherTypeIpv4 : kEtherTypeIpv6;
  }
};

// Each of these writes at `cursor` and moves it on.
void put_ethernet(uint8_t*& cursor, const LinkRoute& link, uint16_t ether_type);
void put_ip(uint8_t*& cursor, const IpRoute& ip, uint8_t protocol, size_t payload_bytes);

/// The UDP source port that carries a flow label's entropy.
uint16_t udp_port_for(uint32_t flow_label);
/// The label of a connection whose program chose none. Both ends get the same one.
uint32_t flow_label_for(Qpn local, Qpn remote);

/// Everything in front of the BTH, built once for a destination and stamped on each packet.
class RoceRoute {
 public:
  static constexpr size_t kMaxBytes =
      sizeof(EthernetHeader) + sizeof(VlanTag) + sizeof(Ipv6Header) + sizeof(UdpHeader);

  RoceRoute() = default;
  RoceRoute(const LinkRoute& link, const IpRoute& ip, uint16_t udp_source_port);

  /// Writes the headers for `body_bytes` of UDP payload and returns where that goes. `frame` has
  /// room for at least kMaxBytes.
  uint8_t* stamp(uint8_t* frame, size_t body_bytes) const;
  [[nodiscard]] uint8_t priority(Trust trust) const;
  [[nodiscard]] uint8_t ip_offset() const { return ip_offset_; }
  [[nodiscard]] uint8_t size() const { return udp_offset_ + sizeof(UdpHeader); }

 private:
  std::array<uint8_t, kMaxBytes> bytes_{};  // as for an empty IP payload
  uint8_t ip_offset_ = 0;
  uint8_t udp_offset_ = 0;
};

}  // namespace urnic::wire
