// The nodes and ports of a topology, numbered. It never changes, so any thread may read it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fabric/topology.h"

namespace urnic::fabric {

/// The NICs come first, in the order of Topology::nics(), and then the switches in theirs.
using NodeId = uint32_t;
/// Link N joins ports 2N and 2N + 1. NIC N's link is link N, and its own port is port 2N.
using PortId = uint32_t;

constexpr PortId peer_of(PortId port) { return port ^ 1U; }
constexpr size_t link_of(PortId port) { return port / 2; }
constexpr PortId port_of_nic(NodeId nic) { return 2 * nic; }

class Layout {
 public:
  struct Node {
    std::string name;
    std::vector<PortId> ports;
  };

  struct Port {
    /// Its node's name and its peer's: `leaf0:spine0` is the port of leaf0 that sends to spine0.
    std::string name;
    NodeId node;
    LinkSettings link;
  };

  explicit Layout(Topology topology);

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] std::span<const Nic> nics() const { return nics_; }
  [[nodiscard]] std::span<const Node> nodes() const { return nodes_; }
  [[nodiscard]] std::span<const Port> ports() const { return ports_; }

  [[nodiscard]] bool is_nic(NodeId node) const { return node < nics_.size(); }
  /// The node at the other end of the port's link.
  [[nodiscard]] NodeId neighbour(PortId port) const { return ports_[peer_of(port)].node; }
  /// For a NIC, these are the settings of its switch.
  [[nodiscard]] const SwitchSettings& switch_settings(NodeId node) const {
    return topology_.switches[is_nic(node) ? nics_[node].switch_index : node - nics_.size()];
  }

  [[nodiscard]] std::optional<NodeId> find_node(std::string_view name) const;
  [[nodiscard]] std::optional<PortId> find_port(std::string_view name) const;

 private:
  void add_link(NodeId lower, NodeId upper, const LinkSettings& link);

  Topology topology_;
  std::vector<Nic> nics_;
  std::vector<Node> nodes_;
  std::vector<Port> ports_;
};

}  // namespace urnic::fabric
