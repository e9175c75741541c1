// Everything that the daemon takes from a configuration, as text to compare. It makes no use of the
// table of keys, so it can judge that table.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "config/config.h"
#include "config/fabric/fabric_file.h"
#include "steering/language/language.h"

namespace urnic::test {

template <typename Number>
std::string optional_text(const std::optional<Number>& number) {
  return number ? std::to_string(*number) : "-";
}

inline std::string settings_text(const config::DeviceSettings& device) {
  std::string text = fmt::format(
      "{}: {} mac {} mtu {} vlan {} priority {} dscp {}\n"
      "  part_id {} tap '{}' netdev '{}' follows_addresses {} administrator {}\n",
      device.name, device.describe_link(), device.mac.to_string(), device.mtu,
      optional_text(device.vlan), device.priority, device.dscp, device.part_id, device.tap,
      device.netdev, device.follows_addresses,
      device.administrator ? device.administrator->to_string() : "-");
  if (!device.offloads) text += "  without offloads\n";
  const auto& [algorithm, line_rate, min_rate, cnp_interval, cnp_dscp] = device.congestion;
  text += fmt::format("  congestion {} {} {} {} {}\n", static_cast<int>(algorithm), line_rate,
                      min_rate, cnp_interval, cnp_dscp);
  const auto& [level, label, hops, traffic_class, mtu, rate, lifetime] = device.broadcast;
  text += fmt::format("  broadcast {} {} {} {} {} {} {}\n", level, label, hops, traffic_class, mtu,
                      rate, lifetime);
  for (const auto& [ip, prefix_length, is_shared] : device.addresses) {
    text += fmt::format("  address {}/{} shared {}\n", ip.to_string(), prefix_length, is_shared);
  }
  for (const auto& [network, gateway] : device.routes) {
    text += fmt::format("  route {}/{} via {}\n", network.ip.to_string(), network.prefix_length,
                        gateway ? gateway->to_string() : "-");
  }
  for (const auto& [ip, mac] : device.neighbours) {
    text += fmt::format("  neighbour {} {}\n", ip.to_string(), mac.to_string());
  }
  const config::Overlay overlay = device.overlay.value_or(config::Overlay{});
  for (const wire::IpAddress& remote : overlay.remotes) {
    text += fmt::format("  remote {}\n", remote.to_string());
  }
  return text;
}

inline std::string settings_text(const config::Config& config) {
  const config::AccessSettings& access = config.access;
  const auto& [devices, fabric, poll, dma, lcores, cpus, huge_pages, telemetry] = config.dataplane;
  std::string text = fmt::format(
      "socket {} log_level {} only_unseen {}\n"
      "owner {} group {} mode {:o} operators {} user {}\n"
      "poll {} dma {} lcores {} cpus {} huge_pages {} telemetry '{}'\n",
      config.socket, config.log_level,
      config.logged_explanations == config::LoggedExplanations::kUnseen,
      optional_text(access.owner), optional_text(access.group), access.mode,
      optional_text(access.operators),
      access.run_as ? fmt::format("{}:{}", access.run_as->uid, access.run_as->gid) : "-",
      static_cast<int>(poll), dma == config::DmaMode::kCopy ? "copy" : "mapped", lcores, cpus,
      static_cast<int>(huge_pages), telemetry);
  if (fabric) text += config::list_fabric(*fabric);
  for (const config::DeviceSettings& device : devices) {
    text += settings_text(device) + fmt::format("  socket {}\n", config.socket_of(device.name));
    for (const steering::Rule& rule : config.flows.at(device.name).rules()) {
      text += fmt::format("  rule {}\n", to_string(rule));
    }
  }
  return text;
}

}  // namespace urnic::test
