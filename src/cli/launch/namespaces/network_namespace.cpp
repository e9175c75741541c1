#include "cli/launch/namespaces/network_namespace.h"

#include <fmt/format.h>
#include <net/if.h>

#include <fstream>
#include <optional>
#include <set>

#include "cli/launch/namespaces/user_namespace.h"
#include "cli/launch/process/system_program.h"
#include "config/host_interface.h"

namespace urnic::cli {
namespace {

bool kernel_has_ipv6() {
  int disabled = 1;
  return std::ifstream("/proc/sys/net/ipv6/conf/default/disable_ipv6") >> disabled && disabled == 0;
}

/// The kernel's own link-local address would be unusable until duplicate detection ended.
std::string bring_up(const std::string& interface, bool has_ipv6) {
  return (has_ipv6 ? fmt::format("link set dev {} addrgenmode none\n", interface) : "") +
         fmt::format("link set dev {} up\n", interface);
}

/// It goes by position, because a device's own name may leave no room for more letters.
std::string peer_name(size_t position) { return fmt::format("urnic{}-peer", position); }

std::string interface_script(const config::DeviceSettings& device, const std::string& peer,
                             bool has_dummy, bool has_ipv6) {
  // Linux takes IPv6 off an interface with less.
  constexpr unsigned kLeastIpv6Mtu = 1280;
  has_ipv6 = has_ipv6 && device.mtu >= kLeastIpv6Mtu;
  std::string script = fmt::format("link add name {} address {} mtu {} type ", device.netdev,
                                   device.mac.to_string(), device.mtu);
  if (has_dummy) {
    script += "dummy\n";
  } else {
    // A veth has a carrier only while its peer is up.
    script +=
        fmt::format("veth peer name {} mtu {}\n{}", peer, device.mtu, bring_up(peer, has_ipv6));
  }
  script += bring_up(device.netdev, has_ipv6);

  std::vector<config::Address> addresses = device.addresses;
  const auto link_local = wire::IpAddress::link_local(device.mac);
  if (!config::has_address(addresses, link_local)) addresses.push_back({link_local, 64});
  for (const config::Address& address : addresses) {
    if (!address.ip.is_ipv4() && !has_ipv6) continue;
    script +=
        fmt::format("address add {}/{} dev {}{}\n", address.ip.to_string(), address.prefix_length,
                    device.netdev, address.ip.is_ipv4() ? "" : " nodad");
  }
  return script;
}

}  // namespace

void check_interface_names(const std::vector<config::DeviceSettings>& devices) {
  // The kernel keeps "all" and "default" for its settings.
  std::set<std::string> taken{"lo", "all", "default"};
  for (size_t position = 0; position < devices.size(); ++position)
    taken.insert(peer_name(position));
  for (const config::DeviceSettings& device : devices) {
    // Other characters would mean something to `ip -batch`, or to the kernel.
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
  const std::optional<std::string> ip = find_system_program("ip");
  if (!ip) {
    throw abi::Error(ENOENT,
                     "--netns needs the `ip` program, which is not in PATH, /usr/sbin or /sbin; "
                     "install iproute2");
  }
  enter_network_namespace_as_root(signals);

  const bool has_ipv6 = kernel_has_ipv6();
  const auto make_interfaces = [&](bool has_dummy) {
    std::string script = "link set dev lo up\n";
    for (size_t position = 0; position < devices.size(); ++position) {
      script += interface_script(devices[position], peer_name(position), has_dummy, has_ipv6);
    }
    return run_system_program({*ip, "-batch", "-"}, script, signals);
  };
  // Without the dummy driver, the first attempt stops before it has made anything.
  const auto dummy_failure = make_interfaces(true);
  if (!dummy_failure) return;
  if (const auto veth_failure = make_interfaces(false)) {
    throw abi::Error(ENODEV, fmt::format("--netns can make neither dummy interfaces ({}) nor veth "
                                         "pairs ({}); load the dummy or veth kernel module",
                                         *dummy_failure, *veth_failure));
  }
}

}  // namespace urnic::cli
