#include "transport/port.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "abi/error.h"

namespace urnic::transport {

ibv_mtu Port::active_mtu() const {
  // What mlx5 and rdma_cm leave for the headers.
  constexpr uint32_t kHeaderAllowance = 96;
  for (const ibv_mtu mtu : {IBV_MTU_4096, IBV_MTU_2048, IBV_MTU_1024, IBV_MTU_512}) {
    if (bytes_of(mtu) + kHeaderAllowance <= ethernet_mtu) return mtu;
  }
  return IBV_MTU_256;
}

std::vector<wire::IpAddress> Port::addresses() const {
  std::vector<wire::IpAddress> used = gids;
  std::erase(used, wire::IpAddress{});
  return used;
}

bool Port::set_addresses(const std::vector<wire::IpAddress>& wanted) {
  const std::vector<wire::IpAddress> before = gids;
  for (wire::IpAddress& gid : std::span(gids).subspan(1)) {
    if (std::ranges::find(wanted, gid) == wanted.end()) gid = {};
  }
  // In rxe's order: IPv4, then IPv6.
  for (const bool ipv4 : {true, false}) {
    for (const wire::IpAddress& address : wanted) {
      if (address.is_ipv4() != ipv4 || has_address(address)) continue;
      if (const auto hole = std::ranges::find(gids, wire::IpAddress{}); hole != gids.end()) {
        *hole = address;
      } else if (gids.size() < abi::kGidTableSize) {
        gids.push_back(address);
      }
    }
  }
  return gids != before;
}

wire::LinkRoute Port::link_to(const wire::MacAddress& destination, uint8_t priority) const {
  wire::LinkRoute link{mac, destination};
  if (vlan) link.vlan = *vlan | ((priority != 0 ? priority : default_priority) & 7U) << 13;
  return link;
}

abi::AddressVector Port::vector_for(const ibv_ah_attr& address) const {
  const auto refuse = [](const std::string& reason) { throw abi::Error(EINVAL, reason); };
  const ibv_global_route& grh = address.grh;
  const auto destination = wire::IpAddress::from_gid(grh.dgid.raw);
  if (address.is_global == 0) {
    refuse("RoCE addresses need a GRH: set is_global and grh.dgid (many tools need -g or -x)");
  }
  if (address.port_num != abi::kPortNumber) {
    refuse(
        fmt::format("the address names port {}, and the device has only port 1", address.port_num));
  }
  if (grh.sgid_index >= gids.size()) {
    refuse(fmt::format("source GID index {} is not in the table, which runs from 0 to {}",
                       grh.sgid_index, gids.size() - 1));
  }
  if (!has_gid(grh.sgid_index)) {
    refuse(fmt::format("source GID {} is empty, because its address was removed", grh.sgid_index));
  }
  if (destination.is_unspecified()) refuse("the destination GID is zero");
  if (destination.is_ipv4() != gids[grh.sgid_index].is_ipv4()) {
    refuse(fmt::format("source GID {} ({}) and destination {} are of different IP versions",
                       grh.sgid_index, gids[grh.sgid_index].to_string(), destination.to_string()));
  }
  const uint32_t flow_label = grh.flow_label & wire::Ipv6Header::kFlowLabelMask;
  // As in Linux, the route's hop limit replaces the caller's for unicast.
  const bool keeps_hop_limit = destination.is_multicast() && grh.hop_limit != 0;
  return {.gid = destination.bytes,
          .udp_source_port = wire::udp_port_for(flow_label),
          .flow_label = flow_label,
          .source_gid_index = grh.sgid_index,
          .traffic_class = grh.traffic_class,
          .hop_limit = keeps_hop_limit ? grh.hop_limit : wire::kDefaultHopLimit,
          .service_level = address.sl};
}

std::optional<wire::RoceRoute> Port::route_for(const abi::AddressVector& vector) const {
  if (!has_gid(vector.source_gid_index)) return std::nullopt;
  const wire::IpRoute ip{.source = gids[vector.source_gid_index],
                         .destination = {vector.gid},
                         .traffic_class = traffic_class_for(vector.traffic_class),
                         .hop_limit = vector.hop_limit,
                         .flow_label = vector.flow_label};
  if (ip.source.is_ipv4() != ip.destination.is_ipv4()) return std::nullopt;
  return wire::RoceRoute(link_to({vector.mac}, vector.service_level), ip, vector.udp_source_port);
}

}  // namespace urnic::transport
