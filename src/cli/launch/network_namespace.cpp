#include "cli/launch/network_namespace.h"

#include <fmt/format.h>

#include <fstream>
#include <optional>

#include "cli/launch/system_program.h"
#include "cli/launch/user_namespace.h"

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

std::string interface_script(const Node& node, bool has_dummy, bool has_ipv6) {
  std::string script = fmt::format("link add name {} address {} mtu {} type ", node.name,
                                   node.mac.to_string(), node.mtu);
  if (has_dummy) {
    script += "dummy\n";
  } else {
    // A veth has a carrier only while its peer is up.
    const std::string peer = node.name + "-peer";
    script += fmt::format("veth peer name {} mtu {}\n{}", peer, node.mtu, bring_up(peer, has_ipv6));
  }
  script += bring_up(node.name, has_ipv6);
  script += fmt::format("address add {}/24 dev {}\n", node.ipv4, node.name);
  if (!has_ipv6) return script;
  for (const std::string& address :
       {node.ipv6, wire::IpAddress::link_local(node.mac).to_string()}) {
    script += fmt::format("address add {}/64 dev {} nodad\n", address, node.name);
  }
  return script;
}

}  // namespace

void enter_private_network(const std::vector<Node>& nodes, const SignalQueue& signals) {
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
    for (const Node& node : nodes) script += interface_script(node, has_dummy, has_ipv6);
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
