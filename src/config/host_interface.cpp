#include "config/host_interface.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netlink/route/addr.h>
#include <netlink/route/neighbour.h>
#include <netlink/route/route.h>
#include <netpacket/packet.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <bit>
#include <map>
#include <memory>

#include "abi/fd.h"

namespace urnic::config {
namespace {

wire::IpAddress ip_of(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return wire::IpAddress::from_gid(
        reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr.s6_addr);
  }
  return wire::IpAddress::from_ipv4(
      std::bit_cast<wire::Ipv4Bytes>(reinterpret_cast<const sockaddr_in*>(address)->sin_addr));
}

Address address_of(const ifaddrs& entry) {
  const wire::IpAddress mask = ip_of(entry.ifa_netmask);
  int length = 0;
  for (const uint8_t byte : std::span(mask.bytes).last(mask.is_ipv4() ? 4 : 16)) {
    length += std::popcount(byte);
  }
  return {ip_of(entry.ifa_addr), static_cast<uint8_t>(length), /*shared_with_kernel=*/true};
}

unsigned mtu_of(const std::string& name) {
  const abi::Fd socket(
      abi::checked(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "cannot create a socket"));
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  abi::checked(::ioctl(socket.get(), SIOCGIFMTU, &request), "cannot read the interface's MTU");
  return request.ifr_mtu;
}

template <typename Object>
using NetlinkPtr = std::unique_ptr<Object, void (*)(Object*)>;

void check_netlink(int result, const std::string& what) {
  if (result < 0) throw abi::Error(EIO, fmt::format("{}: {}", what, nl_geterror(result)));
}

NetlinkPtr<nl_sock> open_netlink() {
  NetlinkPtr<nl_sock> socket(nl_socket_alloc(), nl_socket_free);
  check_netlink(socket ? nl_connect(socket.get(), NETLINK_ROUTE) : -NLE_NOMEM,
                "cannot open netlink");
  return socket;
}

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

NetlinkPtr<nl_addr> netlink_address(const wire::IpAddress& ip) {
  const std::span bytes = std::span(ip.bytes).last(ip.is_ipv4() ? 4 : 16);
  return {nl_addr_build(ip.is_ipv4() ? AF_INET : AF_INET6, bytes.data(), bytes.size()),
          nl_addr_put};
}

std::vector<Route> routes_through(nl_sock* netlink, int interface) {
  nl_cache* cache = nullptr;
  check_netlink(rtnl_route_alloc_cache(netlink, AF_UNSPEC, 0, &cache), "cannot list the routes");
  std::multimap<uint32_t, Route> by_metric;
  visit_all<rtnl_route>(cache, [&](rtnl_route* route) {
    const int family = rtnl_route_get_family(route);
    if ((family != AF_INET && family != AF_INET6) || rtnl_route_get_type(route) != RTN_UNICAST ||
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
    const nl_addr* link = rtnl_neigh_get_lladdr(entry);
    wire::MacAddress mac{};
    if ((family != AF_INET && family != AF_INET6) || rtnl_neigh_get_ifindex(entry) != interface ||
        rtnl_neigh_get_state(entry) != NUD_PERMANENT || link == nullptr ||
        nl_addr_get_len(link) != sizeof(mac)) {
      return;
    }
    std::memcpy(&mac, nl_addr_get_binary_addr(link), sizeof(mac));
    neighbours.push_back({ip_of(rtnl_neigh_get_dst(entry), family), mac});
  });
  return neighbours;
}

}  // namespace

HostInterface read_host_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  abi::checked(::getifaddrs(&first), "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);

  HostInterface host;
  std::vector<std::string_view> ethernet_names;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr) continue;
    // An IPv4 address may be listed under a label, such as "eth0:1".
    const std::string_view label = entry->ifa_name;
    const bool wanted = label.substr(0, label.find(':')) == name;
    const int family = entry->ifa_addr->sa_family;
    if (family == AF_PACKET) {
      const auto* link = reinterpret_cast<const sockaddr_ll*>(entry->ifa_addr);
      if (link->sll_hatype != ARPHRD_ETHER) continue;
      ethernet_names.push_back(label);
      if (wanted) std::copy_n(link->sll_addr, host.mac.bytes.size(), host.mac.bytes.begin());
    } else if (wanted && (family == AF_INET || family == AF_INET6)) {
      host.addresses.push_back(address_of(*entry));
    }
  }

  if (std::ranges::find(ethernet_names, name) == ethernet_names.end()) {
    const char* cause = ::if_nametoindex(name.c_str()) != 0 ? "is not Ethernet" : "does not exist";
    const std::string choices = ethernet_names.empty()
                                    ? "this network namespace has no Ethernet interface"
                                    : fmt::format("use one of {}", fmt::join(ethernet_names, ", "));
    throw abi::Error(ENODEV, fmt::format("interface '{}' {}; {}", name, cause, choices));
  }
  host.mtu = mtu_of(name);
  const NetlinkPtr<nl_sock> netlink = open_netlink();
  const auto index = static_cast<int>(::if_nametoindex(name.c_str()));
  host.routes = routes_through(netlink.get(), index);
  host.neighbours = permanent_neighbours(netlink.get(), index);
  return host;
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
    const NetlinkPtr<nl_addr> mac(nl_addr_build(AF_LLC, &neighbour.mac, sizeof(neighbour.mac)),
                                  nl_addr_put);
    const NetlinkPtr<rtnl_neigh> request(rtnl_neigh_alloc(), rtnl_neigh_put);
    rtnl_neigh_set_ifindex(request.get(), static_cast<int>(::if_nametoindex(name.c_str())));
    rtnl_neigh_set_dst(request.get(), netlink_address(neighbour.address).get());
    rtnl_neigh_set_lladdr(request.get(), mac.get());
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
