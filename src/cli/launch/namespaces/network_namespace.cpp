#include "cli/launch/namespaces/network_namespace.h"

#include <fmt/format.h>
#include <linux/if_link.h>
#include <net/if.h>
#include <netlink/route/link.h>
#include <netlink/route/link/inet6.h>
#include <netlink/route/link/veth.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "cli/launch/namespaces/user_namespace.h"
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
                        fmt::format("--netns cannot set up {}", rtnl_link_get_name(link.get())));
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

/// Creates the device's interface: one end of a veth pair if there is a `peer`, or else a dummy.
/// Returns libnl's result.
int create_link(nl_sock* netlink, const config::DeviceSettings& device, const char* peer) {
  const LinkRequest link = link_request(device.netdev);
  rtnl_link_set_addr(link.get(), config::netlink_address(device.mac).get());
  rtnl_link_set_mtu(link.get(), device.mtu);
  const int result = rtnl_link_set_type(link.get(), peer != nullptr ? "veth" : "dummy");
  if (result < 0) return result;
  if (peer != nullptr) {
    const LinkRequest other_end(rtnl_link_veth_get_peer(link.get()), rtnl_link_put);
    rtnl_link_set_name(other_end.get(), peer);
    rtnl_link_set_mtu(other_end.get(), device.mtu);
  }
  return rtnl_link_add(netlink, link.get(), NLM_F_CREATE | NLM_F_EXCL);
}

void add_interface(nl_sock* netlink, const config::DeviceSettings& device,
                   const std::string& peer) {
  std::vector<std::string> links{device.netdev};
  if (const int dummy_result = create_link(netlink, device, nullptr); dummy_result < 0) {
    if (const int veth_result = create_link(netlink, device, peer.c_str()); veth_result < 0) {
      throw abi::Error(ENODEV, fmt::format("--netns can make neither dummy interfaces ({}) nor "
                                           "veth pairs ({}); load the dummy or veth kernel module",
                                           nl_geterror(dummy_result), nl_geterror(veth_result)));
    }
    // A veth has a carrier only while its peer is up.
    links.insert(links.begin(), peer);
  }
  // Linux takes IPv6 off an interface with a smaller MTU.
  constexpr unsigned kLeastIpv6Mtu = 1280;
  const bool has_ipv6 = kernel_has_ipv6() && device.mtu >= kLeastIpv6Mtu;
  for (const std::string& name : links) {
    if (has_ipv6) suppress_link_local_address(netlink, name);
    bring_up(netlink, name);
  }

  std::vector<config::Address> addresses = device.addresses;
  const auto link_local = wire::IpAddress::link_local(device.mac);
  if (!config::has_address(addresses, link_local)) addresses.push_back({link_local, 64});
  std::erase_if(addresses,
                [&](const config::Address& address) { return !has_ipv6 && !address.ip.is_ipv4(); });
  config::add_host_addresses(device.netdev, addresses);
}

}  // namespace

void check_interface_names(const std::vector<config::DeviceSettings>& devices) {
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
                     fmt::format("--netns cannot make an interface called {:?}; choose an "
                                 "unused name of up to {} letters, digits, '_', '-' and '.' "
                                 "with --set device.{}.netdev=NAME",
                                 device.netdev, IFNAMSIZ - 1, device.name));
  }
}

void enter_private_network(const std::vector<config::DeviceSettings>& devices,
                           const SignalQueue& signals) {
  enter_network_namespace_as_root(signals);
  const config::NetlinkPtr<nl_sock> netlink = config::open_netlink();
  bring_up(netlink.get(), "lo");
  for (size_t position = 0; position < devices.size(); ++position) {
    add_interface(netlink.get(), devices[position], peer_name(position));
  }
}

}  // namespace urnic::cli
