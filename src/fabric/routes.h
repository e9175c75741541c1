// Where each switch sends a frame: along the shortest paths over the links that are up.
#pragma once

#include <functional>

#include "fabric/layout.h"

namespace urnic::fabric {

class Routes {
 public:
  /// All links are up. The layout must outlive it.
  explicit Routes(const Layout& layout);

  void update(const std::function<bool(PortId)>& is_up);
  /// Counts the updates.
  [[nodiscard]] uint32_t generation() const { return generation_; }

  /// The port by which a switch sends towards a NIC. Where several are equally near, the hash
  /// chooses, and each switch mixes it in its own way. Nothing if there is no path.
  [[nodiscard]] std::optional<PortId> next_hop(NodeId at, NodeId nic, uint32_t hash) const;
  /// The ports by which a frame leaves each node, as far as it gets.
  [[nodiscard]] std::vector<PortId> path(NodeId source, NodeId destination, uint32_t hash) const;
  /// Both ports of every link on the shortest paths between two NICs. Empty if there is no path.
  [[nodiscard]] std::vector<PortId> ports_between(NodeId source, NodeId destination) const;
  /// Whether a switch's port is in the tree on which frames from that NIC are flooded.
  [[nodiscard]] bool floods_to(PortId port, NodeId source) const;

 private:
  [[nodiscard]] NodeId switch_of(NodeId nic) const { return layout_.neighbour(port_of_nic(nic)); }
  [[nodiscard]] size_t index_of(NodeId at, NodeId goal) const {
    return (at - layout_.nics().size()) * switches_ + goal - layout_.nics().size();
  }
  void find_paths_to(NodeId goal, const std::function<bool(PortId)>& is_up);

  const Layout& layout_;
  size_t switches_;
  std::vector<std::vector<PortId>> hops_;  ///< by index_of()
  uint32_t generation_ = 0;
};

}  // namespace urnic::fabric
