#include "config/host_interface.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netlink/route/addr.h>
#include <netlink/route/link.h>
#include <netlink/route/neighbour.h>
#include <netlink/route/route.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "config/netlink.h"

namespace urnic::config {
namespace {

bool is_ip(int family) { return family == AF_INET || family == AF_INET6; }

/// Calls `visit` with each object of a cache, which it then frees.
template <typename Object>
void visit_all(nl_cache* cache, const auto& visit) {
  const NetlinkPtr<nl_cache> owner(cache, nl_cache_free);
  for (nl_object* item = nl_cache_get_first(cache); item != nullptr;
       item = nl_cache_get_next(item)) {
    visit(reinterpret_cast<Object*>(item));
  }
}

/// A default route's destination has no bytes.
wire::IpAddress ip_of(const nl_addr* address, int family) {
  wire::IpAddress ip = family == AF_INET ? wire::IpAddress::from_ipv4({}) : wire::IpAddress{};
  const unsigned size = family == AF_INET ? 4 : 16;
  if (nl_addr_get_len(address) == size) {
    std::memcpy(ip.bytes.end() - size, nl_addr_get_binary_addr(address), size);
  }
  return ip;
}

std::optional<wire::MacAddress> mac_of(const nl_addr* address) {
  wire::MacAddress mac{};
  if (address == nullptr || nl_addr_get_len(address) != sizeof(mac)) return std::nullopt;
  std::memcpy(&mac, nl_addr_get_binary_addr(address), sizeof(mac));
  return mac;
}

struct EthernetLink {
  int index;
  wire::MacAddress mac;
  unsigned mtu;
};

EthernetLink find_ethernet_link(nl_sock* netlink, const std::string& name) {
  nl_cache* cache = nullptr;
  check_netlink(rtnl_link_alloc_cache(netlink, AF_UNSPEC, &cache),
                "cannot list the network interfaces");
  std::optional<EthernetLink> found;
  bool exists = false;
  std::vector<std::string> ethernet_names;
  visit_all<rtnl_link>(cache, [&](rtnl_link* link) {
    const bool is_wanted = name == rtnl_link_get_name(link);
    exists |= is_wanted;
    const std::optional<wire::MacAddress> mac = mac_of(rtnl_link_get_addr(link));
    if (rtnl_link_get_arptype(link) != ARPHRD_ETHER || !mac) return;
    ethernet_names.emplace_back(rtnl_link_get_name(link));
    if (is_wanted) found = {rtnl_link_get_ifindex(link), *mac, rtnl_link_get_mtu(link)};
  });
  if (found) return *found;
  const std::string choices = ethernet_names.empty()
                                  ? "this network namespace has no Ethernet interface"
                                  : fmt::format("use one of {}", fmt::join(ethernet_names, ", "));
  throw abi::Error(ENODEV, fmt::format("interface '{}' {}; {}", name,
                                       exists ? "is not Ethernet" : "does not exist", choices));
}

std::vector<Address> addresses_on(nl_sock* netlink, int interface) {
  nl_cache* cache = nullptr;
  check_netlink(rtnl_addr_alloc_cache(netlink, &cache), "cannot list the addresses");
  std::vector<Address> addresses;
  visit_all<rtnl_addr>(cache, [&](rtnl_addr* entry) {
    const int family = rtnl_addr_get_family(entry);
    const nl_addr* local = rtnl_addr_get_local(entry);
    if (!is_ip(family) || rtnl_addr_get_ifindex(entry) != interface || local == nullptr) return;
    addresses.push_back({ip_of(local, family), static_cast<uint8_t>(rtnl_addr_get_prefixlen(entry)),
                         /*shared_with_kernel=*/true});
  });
  return addresses;
}

std::vector<Route> routes_through(nl_sock* netlink, int interface) {
  nl_cache* cache = nullptr;
  check_netlink(rtnl_route_alloc_cache(netlink, AF_UNSPEC, 0, &cache), "cannot list the routes");
  std::multimap<uint32_t, Route> by_metric;
  visit_all<rtnl_route>(cache, [&](rtnl_route* route) {
    const int family = rtnl_route_get_family(route);
    if (!is_ip(family) || rtnl_route_get_type(route) != RTN_UNICAST ||
        rtnl_route_get_table(route) != RT_TABLE_MAIN) {
      return;
    }
    const nl_addr* network = rtnl_route_get_dst(route);
    for (int index = 0; index < rtnl_route_get_nnexthops(route); ++index) {
      rtnl_nexthop* hop = rtnl_route_nexthop_n(route, index);
      if (rtnl_route_nh_get_ifindex(hop) != interface) continue;
      Route found{{ip_of(network, family), static_cast<uint8_t>(nl_addr_get_prefixlen(network))}};
      if (const nl_addr* gateway = rtnl_route_nh_get_gateway(hop)) {
        found.gateway = ip_of(gateway, family);
      } else if (const nl_addr* of_other_family = rtnl_route_nh_get_via(hop)) {
        found.gateway = ip_of(of_other_family, nl_addr_get_family(of_other_family));
      }
      by_metric.emplace(rtnl_route_get_priority(route), found);
    }
  });
  std::vector<Route> routes;
  for (const auto& [metric, route] : by_metric) routes.push_back(route);
  return routes;
}

std::vector<StaticNeighbour> permanent_neighbours(nl_sock* netlink, int interface) {
  nl_cache* cache = nullptr;
  check_netlink(rtnl_neigh_alloc_cache(netlink, &cache), "cannot list the neighbours");
  std::vector<StaticNeighbour> neighbours;
  visit_all<rtnl_neigh>(cache, [&](rtnl_neigh* entry) {
    const int family = rtnl_neigh_get_family(entry);
    const std::optional<wire::MacAddress> mac = mac_of(rtnl_neigh_get_lladdr(entry));
    if (!is_ip(family) || rtnl_neigh_get_ifindex(entry) != interface ||
        rtnl_neigh_get_state(entry) != NUD_PERMANENT || !mac) {
      return;
    }
    neighbours.push_back({ip_of(rtnl_neigh_get_dst(entry), family), *mac});
  });
  return neighbours;
}

}  // namespace

HostInterface read_host_interface(const std::string& name) {
  const NetlinkPtr<nl_sock> netlink = open_netlink();
  const EthernetLink link = find_ethernet_link(netlink.get(), name);
  return {link.mac, link.mtu, addresses_on(netlink.get(), link.index),
          routes_through(netlink.get(), link.index),
          permanent_neighbours(netlink.get(), link.index)};
}

void add_host_addresses(const std::string& name, const std::vector<Address>& addresses) {
  const NetlinkPtr<nl_sock> netlink = open_netlink();
  for (const Address& address : addresses) {
    const NetlinkPtr<nl_addr> local = netlink_address(address.ip);
    const NetlinkPtr<rtnl_addr> request(rtnl_addr_alloc(), rtnl_addr_put);
    nl_addr_set_prefixlen(local.get(), address.prefix_length);
    rtnl_addr_set_local(request.get(), local.get());
    rtnl_addr_set_ifindex(request.get(), static_cast<int>(::if_nametoindex(name.c_str())));
    if (!address.ip.is_ipv4()) rtnl_addr_set_flags(request.get(), IFA_F_NODAD);
    check_netlink(rtnl_addr_add(netlink.get(), request.get(), NLM_F_REPLACE),
                  fmt::format("cannot give {} the address {}", name, address.ip.to_string()));
  }
}

void add_host_neighbours(const std::string& name, const std::vector<StaticNeighbour>& neighbours) {
  const NetlinkPtr<nl_sock> netlink = open_netlink();
  for (const StaticNeighbour& neighbour : neighbours) {
    const NetlinkPtr<rtnl_neigh> request(rtnl_neigh_alloc(), rtnl_neigh_put);
    rtnl_neigh_set_ifindex(request.get(), static_cast<int>(::if_nametoindex(name.c_str())));
    rtnl_neigh_set_dst(request.get(), netlink_address(neighbour.address).get());
    rtnl_neigh_set_lladdr(request.get(), netlink_address(neighbour.mac).get());
    rtnl_neigh_set_state(request.get(), NUD_PERMANENT);
    check_netlink(
        rtnl_neigh_add(netlink.get(), request.get(), NLM_F_CREATE | NLM_F_REPLACE),
        fmt::format("cannot give {} the neighbour {}", name, neighbour.address.to_string()));
  }
}

bool has_address(const std::vector<Address>& addresses, const wire::IpAddress& ip) {
  return std::ranges::find(addresses, ip, &Address::ip) != addresses.end();
}

std::vector<Address> addresses_beside(const HostInterface& host, const DeviceSettings& device) {
  if (device.follows_addresses) return host.addresses;
  std::vector<Address> addresses = device.addresses;
  // An interface's addresses are untagged, so on a VLAN the kernel answers for none of them.
  if (device.vlan) return addresses;
  const auto link_local = wire::IpAddress::link_local(device.mac);
  if (has_address(host.addresses, link_local) && !has_address(addresses, link_local)) {
    addresses.push_back({link_local, 64});
  }
  for (Address& address : addresses) {
    address.shared_with_kernel = has_address(host.addresses, address.ip);
  }
  return addresses;
}

}  // namespace urnic::config
