#include "ctrl/explain/fabric_trouble.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace urnic::ctrl {

FabricTrouble::FabricTrouble(const fabric::Layout& layout, fabric::Status status)
    : layout_(layout), status_(std::move(status)) {
  routes_.update([&](fabric::PortId port) { return status_.ports[port].is_up; });
}

std::string FabricTrouble::between(const std::string& one, const std::string& other) const {
  const std::optional<fabric::NodeId> from = layout_.find_node(one);
  const std::optional<fabric::NodeId> to = layout_.find_node(other);
  if (!from || !to || from == to || !layout_.is_nic(std::max(*from, *to))) return {};
  const std::vector<fabric::PortId> ports = routes_.ports_between(*from, *to);
  if (ports.empty()) {
    return "the fabric has no path between them, with these down: " + list_what_is_down();
  }
  if (std::string drops = worst_drops(ports); !drops.empty()) return drops;
  for (const fabric::PortId port : ports) {
    if (status_.ports[port].paused == 0) continue;
    return fmt::format("PFC is pausing {} on their way", layout_.ports()[port].name);
  }
  return {};
}

std::string FabricTrouble::list_what_is_down() const {
  constexpr size_t kMostListed = 4;
  std::vector<std::string> names;
  for (fabric::NodeId node = 0; node < status_.node_faults.size(); ++node) {
    if (status_.node_faults[node].is_down) names.push_back(layout_.nodes()[node].name);
  }
  for (size_t link = 0; link < status_.link_faults.size(); ++link) {
    if (status_.link_faults[link].is_down) names.push_back(layout_.ports()[2 * link].name);
  }
  if (names.size() > kMostListed) {
    names.resize(kMostListed);
    names.emplace_back("and more");
  }
  return fmt::to_string(fmt::join(names, ", "));
}

std::string FabricTrouble::worst_drops(std::span<const fabric::PortId> ports) const {
  using fabric::PortCounters;
  uint64_t most = 0;
  std::string text;
  for (const fabric::PortId port : ports) {
    for (const auto& [counter, cause] :
         {std::pair(&PortCounters::drop_buffer_full, "for want of buffer"),
          std::pair(&PortCounters::drop_by_fault, "by a fault"),
          std::pair(&PortCounters::drop_link_down, "while its link was down")}) {
      const uint64_t drops = status_.ports[port].counters.*counter;
      if (drops <= most) continue;
      most = drops;
      text = fmt::format("{} on their way has dropped {} frames {}", layout_.ports()[port].name,
                         drops, cause);
    }
  }
  return text;
}

}  // namespace urnic::ctrl
