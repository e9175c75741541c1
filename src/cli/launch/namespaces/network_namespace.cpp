#include "cli/launch/namespaces/network_namespace.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/if_link.h>
#include <net/if.h>
#include <netlink/route/link.h>
#include <netlink/route/link/inet6.h>
#include <netlink/route/link/veth.h>
#include <netlink/route/route.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "abi/fd.h"
#include "config/host_interface.h"
#include "config/netlink.h"

namespace urnic::cli {
namespace {

bool kernel_has_ipv6() {
  int disabled = 1;
  return std::ifstream("/proc/sys/net/ipv6/conf/default/disable_ipv6") >> disabled && disabled == 0;
}

using LinkRequest = config::NetlinkPtr<rtnl_link>;

LinkRequest link_request(const std::string& name) {
  LinkRequest link(rtnl_link_alloc(), rtnl_link_put);
  if (!link) throw std::bad_alloc();
  rtnl_link_set_name(link.get(), name.c_str());
  return link;
}

/// Without NLM_F_CREATE, the request changes the interface that has its name.
void change_link(nl_sock* netlink, const LinkRequest& link) {
  config::check_netlink(rtnl_link_add(netlink, link.get(), 0),
                        fmt::format("cannot set up {}", rtnl_link_get_name(link.get())));
}

void bring_up(nl_sock* netlink, const std::string& name) {
  const LinkRequest link = link_request(name);
  rtnl_link_set_flags(link.get(), IFF_UP);
  change_link(netlink, link);
}

/// The kernel's own link-local address would be unusable until duplicate detection ended.
void suppress_link_local_address(nl_sock* netlink, const std::string& name) {
  const LinkRequest link = link_request(name);
  rtnl_link_inet6_set_addr_gen_mode(link.get(), IN6_ADDR_GEN_MODE_NONE);
  change_link(netlink, link);
}

/// The name goes by position, because a device's own name may leave no room for more letters.
std::string peer_name(size_t position) { return fmt::format("urnic{}-peer", position); }

LinkRequest device_link(const config::DeviceSettings& device) {
  LinkRequest link = link_request(device.netdev);
  rtnl_link_set_addr(link.get(), config::netlink_address(device.mac).get());
  rtnl_link_set_mtu(link.get(), device.mtu);
  return link;
}

/// Returns libnl's result.
int create_link(nl_sock* netlink, const LinkRequest& link, const char* type) {
  const int result = rtnl_link_set_type(link.get(), type);
  return result < 0 ? result : rtnl_link_add(netlink, link.get(), NLM_F_CREATE | NLM_F_EXCL);
}

/// Creates the device's interface as one end of a veth pair. The other end is in `peer_namespace`
/// if that is open. Returns libnl's result.
int create_veth(nl_sock* netlink, const config::DeviceSettings& device, const std::string& peer,
                const abi::Fd& peer_namespace = {}) {
  const LinkRequest link = device_link(device);
  if (const int result = rtnl_link_set_type(link.get(), "veth"); result < 0) return result;
  const LinkRequest other_end(rtnl_link_veth_get_peer(link.get()), rtnl_link_put);
  rtnl_link_set_name(other_end.get(), peer.c_str());
  rtnl_link_set_mtu(other_end.get(), device.mtu);
  if (peer_namespace) rtnl_link_set_ns_fd(other_end.get(), peer_namespace.get());
  return rtnl_link_add(netlink, link.get(), NLM_F_CREATE | NLM_F_EXCL);
}

bool carries_ipv6(const config::DeviceSettings& device) {
  // Linux takes IPv6 off an interface with a smaller MTU.
  constexpr unsigned kLeastIpv6Mtu = 1280;
  return kernel_has_ipv6() && device.mtu >= kLeastIpv6Mtu;
}

/// Brings the device's interface up, with the device's addresses.
void configure_interface(nl_sock* netlink, const config::DeviceSettings& device) {
  const bool has_ipv6 = carries_ipv6(device);
  if (has_ipv6) suppress_link_local_address(netlink, device.netdev);
  bring_up(netlink, device.netdev);

  std::vector<config::Address> addresses = device.addresses;
  const auto link_local = wire::IpAddress::link_local(device.mac);
  if (!config::has_address(addresses, link_local)) addresses.push_back({link_local, 64});
  std::erase_if(addresses,
                [&](const config::Address& address) { return !has_ipv6 && !address.ip.is_ipv4(); });
  config::add_host_addresses(device.netdev, addresses);
}

void add_unconnected_interface(nl_sock* netlink, const config::DeviceSettings& device,
                               const std::string& peer) {
  if (const int dummy_result = create_link(netlink, device_link(device), "dummy");
      dummy_result < 0) {
    if (const int veth_result = create_veth(netlink, device, peer); veth_result < 0) {
      throw abi::Error(ENODEV, fmt::format("cannot make dummy interfaces ({}) or veth pairs ({}); "
                                           "load the dummy or veth kernel module",
                                           nl_geterror(dummy_result), nl_geterror(veth_result)));
    }
    // A veth has a carrier only while its peer is up.
    if (carries_ipv6(device)) suppress_link_local_address(netlink, peer);
    bring_up(netlink, peer);
  }
  configure_interface(netlink, device);
}

/// Gives the interface the device's routes that have no gateway. The bridge has no router.
void add_link_routes(nl_sock* netlink, const config::DeviceSettings& device) {
  for (const config::Route& route : device.routes) {
    if (route.gateway || (!route.network.ip.is_ipv4() && !carries_ipv6(device))) continue;
    const config::NetlinkPtr<nl_addr> network = config::netlink_address(route.network.ip);
    nl_addr_set_prefixlen(network.get(), route.network.prefix_length);
    const config::NetlinkPtr<rtnl_route> request(rtnl_route_alloc(), rtnl_route_put);
    rtnl_nexthop* hop = rtnl_route_nh_alloc();
    if (!request || hop == nullptr) throw std::bad_alloc();
    rtnl_route_nh_set_ifindex(hop, static_cast<int>(::if_nametoindex(device.netdev.c_str())));
    rtnl_route_add_nexthop(request.get(), hop);
    rtnl_route_set_dst(request.get(), network.get());
    // Where several interfaces have a route, the first keeps it.
    if (const int result = rtnl_route_add(netlink, request.get(), NLM_F_EXCL);
        result != -NLE_EXIST) {
      config::check_netlink(result, fmt::format("cannot give {} its routes", device.netdev));
    }
  }
}

constexpr const char* kBridgeName = "bridge";

}  // namespace

void check_interface_names(std::string_view option,
                           const std::vector<config::DeviceSettings>& devices) {
  // The kernel keeps "all" and "default" for its settings.
  std::set<std::string> taken{"lo", "all", "default"};
  for (size_t position = 0; position < devices.size(); ++position)
    taken.insert(peer_name(position));
  for (const config::DeviceSettings& device : devices) {
    // The kernel refuses some other characters, and expands "%d".
    const auto is_plain = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
    };
    if (device.netdev.size() < IFNAMSIZ && std::ranges::all_of(device.netdev, is_plain) &&
        taken.insert(device.netdev).second) {
      continue;
    }
    throw abi::Error(EINVAL,
                     fmt::format("{} cannot make an interface called {:?}; choose an "
                                 "unused name of up to {} letters, digits, '_', '-' and '.' "
                                 "with --set device.{}.netdev=NAME",
                                 option, device.netdev, IFNAMSIZ - 1, device.name));
  }
}

void add_private_interfaces(const std::vector<config::DeviceSettings>& devices) {
  const config::NetlinkPtr<nl_sock> netlink = config::open_netlink();
  bring_up(netlink.get(), "lo");
  for (size_t position = 0; position < devices.size(); ++position) {
    add_unconnected_interface(netlink.get(), devices[position], peer_name(position));
  }
}

void add_bridge() {
  const config::NetlinkPtr<nl_sock> netlink = config::open_netlink();
  if (const int result = create_link(netlink.get(), link_request(kBridgeName), "bridge");
      result < 0) {
    throw abi::Error(ENODEV, fmt::format("cannot make a bridge ({}); load the bridge kernel module",
                                         nl_geterror(result)));
  }
  if (kernel_has_ipv6()) suppress_link_local_address(netlink.get(), kBridgeName);
  bring_up(netlink.get(), kBridgeName);
}

void enter_bridged_network(const std::vector<config::DeviceSettings>& devices, size_t first_port) {
  const config::NetlinkPtr<nl_sock> at_bridge = config::open_netlink();
  const int bridge = static_cast<int>(::if_nametoindex(kBridgeName));
  const abi::Fd bridge_namespace(abi::checked(::open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC),
                                              "cannot open the bridge's network namespace"));
  abi::checked(::unshare(CLONE_NEWNET),
               "cannot make a network namespace (see the sysctl user.max_net_namespaces)");
  const config::NetlinkPtr<nl_sock> netlink = config::open_netlink();
  bring_up(netlink.get(), "lo");
  for (size_t position = 0; position < devices.size(); ++position) {
    const config::DeviceSettings& device = devices[position];
    const std::string port = fmt::format("port{}", first_port + position);
    if (const int result = create_veth(netlink.get(), device, port, bridge_namespace); result < 0) {
      throw abi::Error(ENODEV, fmt::format("cannot make a veth pair ({}); load the veth kernel "
                                           "module",
                                           nl_geterror(result)));
    }
    if (carries_ipv6(device)) suppress_link_local_address(at_bridge.get(), port);
    const LinkRequest enslavement = link_request(port);
    rtnl_link_set_master(enslavement.get(), bridge);
    rtnl_link_set_flags(enslavement.get(), IFF_UP);
    change_link(at_bridge.get(), enslavement);
    configure_interface(netlink.get(), device);
    add_link_routes(netlink.get(), device);
  }
}

}  // namespace urnic::cli
