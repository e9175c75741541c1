#include "fabric/layout.h"

#include <algorithm>

namespace urnic::fabric {

Layout::Layout(Topology topology) : topology_(std::move(topology)), nics_(topology_.nics()) {
  for (const Nic& nic : nics_) nodes_.push_back({nic.name});
  for (const SwitchSettings& one : topology_.switches) nodes_.push_back({one.name});
  for (NodeId nic = 0; nic < nics_.size(); ++nic) {
    add_link(nic, nics_.size() + nics_[nic].switch_index, switch_settings(nic).host_link);
  }
  for (NodeId node = nics_.size(); node < nodes_.size(); ++node) {
    for (const Uplink& uplink : switch_settings(node).uplinks) {
      if (const std::optional<NodeId> upper = find_node(uplink.to)) {
        add_link(node, *upper, uplink.link);
      }
    }
  }
}

void Layout::add_link(NodeId lower, NodeId upper, const LinkSettings& link) {
  for (const auto& [from, to] : {std::pair(lower, upper), std::pair(upper, lower)}) {
    nodes_[from].ports.push_back(ports_.size());
    ports_.push_back({nodes_[from].name + ":" + nodes_[to].name, from, link});
  }
}

std::optional<NodeId> Layout::find_node(std::string_view name) const {
  const auto found = std::ranges::find(nodes_, name, &Node::name);
  return found != nodes_.end() ? std::optional<NodeId>(found - nodes_.begin()) : std::nullopt;
}

std::optional<PortId> Layout::find_port(std::string_view name) const {
  const auto found = std::ranges::find(ports_, name, &Port::name);
  return found != ports_.end() ? std::optional<PortId>(found - ports_.begin()) : std::nullopt;
}

}  // namespace urnic::fabric
