#include "cli/launch/cluster/hosts.h"

#include <fmt/format.h>

#include <algorithm>

namespace urnic::cli {

fabric::Topology numbered_hosts_on_one_switch(unsigned count) {
  std::vector<std::string> names;
  for (unsigned host = 0; host < count; ++host) names.push_back(fmt::format("host{}", host));
  return fabric::single_switch(std::move(names));
}

/// The hosts' first NICs share a subnet, as do their second ones and so on, by which rdma_cm and
/// UCX keep to a rail. A route on the link joins those subnets.
std::vector<std::string> cluster_defaults(const std::vector<fabric::Nic>& nics) {
  const bool has_rails = std::ranges::any_of(nics, &fabric::Nic::index);
  const char* routes = has_rails ? ", routes=[{to=198.18.0.0/16}, {to=fd75:726e:6963::/48}]" : "";
  std::vector<std::string> defaults{"access.operators_see_all=true"};
  unsigned host_number = 0;
  for (const fabric::Nic& nic : nics) {
    if (nic.index == 0) ++host_number;
    defaults.push_back(
        fmt::format("device+={{name='{0}', verbs_name=urnic{1}, socket={2}.sock, "
                    "addresses=[198.18.{1}.{2}/24, fd75:726e:6963:{1:x}::{2:x}/64]{3}}}",
                    nic.name, nic.index, host_number, routes));
  }
  return defaults;
}

std::vector<Host> group_into_hosts(const std::vector<fabric::Nic>& nics,
                                   const config::Config& config) {
  std::vector<Host> hosts;
  for (size_t position = 0; position < nics.size(); ++position) {
    const fabric::Nic& nic = nics[position];
    if (nic.index == 0) hosts.push_back({nic.host, config.socket_of(nic.name)});
    hosts.back().devices.push_back(config.dataplane.devices.at(position));
  }
  return hosts;
}

const wire::IpAddress& main_address(const config::DeviceSettings& device) {
  const auto ipv4 = std::ranges::find_if(
      device.addresses, [](const config::Address& address) { return address.ip.is_ipv4(); });
  return ipv4 != device.addresses.end() ? ipv4->ip : device.addresses.front().ip;
}

std::vector<std::string> main_addresses(const std::vector<config::DeviceSettings>& devices) {
  std::vector<std::string> addresses;
  for (const config::DeviceSettings& device : devices) {
    addresses.push_back(main_address(device).to_string());
  }
  return addresses;
}

}  // namespace urnic::cli
