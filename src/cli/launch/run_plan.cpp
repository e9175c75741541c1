#include "cli/launch/run_plan.h"

#include <fmt/core.h>

#include <fstream>

namespace urnic::cli {
namespace {

/// Room for RoCE's largest payload, 4,096 bytes, and its headers.
constexpr unsigned kEthernetMtu = 4200;

}  // namespace

RunPlan::RunPlan(const RunOptions& options) : options_(options) {
  if (!options.netns) loopback_.emplace();
  for (unsigned index = 0; index < options.nodes; ++index) {
    Node node{.name = fmt::format("urnic{}", index), .mtu = kEthernetMtu};
    node.ipv4 = loopback_ ? loopback_->ipv4(index) : fmt::format("198.18.0.{}", index + 1);
    node.ipv6 = loopback_ ? loopback_->ipv6(index) : fmt::format("fd75:726e:6963::{:x}", index + 1);
    const wire::Ipv4Bytes v4 = wire::IpAddress::parse(node.ipv4).value_or(wire::IpAddress{}).ipv4();
    node.mac = {{0x02, 0x75, v4[0], v4[1], v4[2], v4[3]}};
    nodes_.push_back(std::move(node));
  }
}

void RunPlan::write_config(const std::filesystem::path& path, bool admits_others) const {
  std::ofstream file(path);
  file << fmt::format("version = 1\nlog_level = \"{}\"\n", options_.verbose ? "debug" : "warn");
  file << "log_explanations = 'unseen'\n";
  if (admits_others) file << "\n[access]\nmode = '0666'\n";
  file << fmt::format("\n[dataplane]\nlcores = {}\ndma = '{}'\n", options_.lcores, options_.dma);
  for (const Node& node : nodes_) {
    file << fmt::format("\n[[device]]\nname = '{}'\nmac = '{}'\nmtu = {}\n", node.name,
                        node.mac.to_string(), node.mtu)
         << fmt::format("addresses = ['{}/24', '{}/64']\nadministrator = '{}'\n", node.ipv4,
                        node.ipv6, nodes_.front().ipv4);
    if (options_.netns) file << fmt::format("netdev = '{}'\n", node.name);
  }
  if (!file.flush()) throw abi::system_error("cannot write " + path.string());
}

}  // namespace urnic::cli
