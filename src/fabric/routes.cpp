#include "fabric/routes.h"

#include <algorithm>

namespace urnic::fabric {
namespace {

/// Every bit of the result depends on every bit of the word.
uint64_t mix(uint64_t word) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  for (int round = 0; round < 3; ++round) word = (word ^ word >> 32) * kGoldenRatio;
  return word >> 32;
}

}  // namespace

Routes::Routes(const Layout& layout)
    : layout_(layout), switches_(layout.topology().switches.size()) {
  update([](PortId) { return true; });
}

void Routes::update(const std::function<bool(PortId)>& is_up) {
  ++generation_;
  hops_.assign(switches_ * switches_, {});
  for (NodeId goal = layout_.nics().size(); goal < layout_.nodes().size(); ++goal) {
    find_paths_to(goal, is_up);
  }
}

/// Searches outwards from the goal, breadth first.
void Routes::find_paths_to(NodeId goal, const std::function<bool(PortId)>& is_up) {
  constexpr uint32_t kUnreached = UINT32_MAX;
  std::vector<uint32_t> distances(layout_.nodes().size(), kUnreached);
  distances[goal] = 0;
  std::vector<NodeId> reached{goal};
  for (size_t next = 0; next < reached.size(); ++next) {
    const NodeId nearer = reached[next];
    for (const PortId port : layout_.nodes()[nearer].ports) {
      const NodeId further = layout_.neighbour(port);
      if (layout_.is_nic(further) || !is_up(port)) continue;
      if (distances[further] == kUnreached) {
        distances[further] = distances[nearer] + 1;
        reached.push_back(further);
      }
      if (distances[further] == distances[nearer] + 1) {
        hops_[index_of(further, goal)].push_back(peer_of(port));
      }
    }
  }
}

std::optional<PortId> Routes::next_hop(NodeId at, NodeId nic, uint32_t hash) const {
  const NodeId goal = switch_of(nic);
  if (goal == at) return peer_of(port_of_nic(nic));
  const std::vector<PortId>& hops = hops_[index_of(at, goal)];
  if (hops.empty()) return std::nullopt;
  const uint64_t salt = mix(uint64_t{layout_.topology().seed} << 32 | at);
  return hops[mix(salt << 32 | hash) * hops.size() >> 32];
}

std::vector<PortId> Routes::path(NodeId source, NodeId destination, uint32_t hash) const {
  std::vector<PortId> ports;
  for (std::optional port = port_of_nic(source); port;) {
    ports.push_back(*port);
    const NodeId node = layout_.neighbour(*port);
    port = layout_.is_nic(node) ? std::nullopt : next_hop(node, destination, hash);
  }
  return ports;
}

std::vector<PortId> Routes::ports_between(NodeId source, NodeId destination) const {
  if (!next_hop(switch_of(source), destination, 0)) return {};
  std::vector<PortId> forward{port_of_nic(source)};
  std::vector<bool> is_reached(layout_.nodes().size());
  for (size_t next = 0; next < forward.size(); ++next) {
    const NodeId node = layout_.neighbour(forward[next]);
    if (is_reached[node]) continue;
    is_reached[node] = true;
    std::ranges::copy(hops_[index_of(node, switch_of(destination))], std::back_inserter(forward));
  }
  forward.push_back(peer_of(port_of_nic(destination)));
  std::vector<PortId> both = forward;
  std::ranges::transform(forward, std::back_inserter(both), peer_of);
  return both;
}

bool Routes::floods_to(PortId port, NodeId source) const {
  const NodeId neighbour = layout_.neighbour(port);
  if (layout_.is_nic(neighbour)) return neighbour != source;
  const std::vector<PortId>& back = hops_[index_of(neighbour, switch_of(source))];
  return !back.empty() && back.front() == peer_of(port);
}

}  // namespace urnic::fabric
