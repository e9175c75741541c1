// The command fabric.list, and the ports that `stats` shows.
#include "ctrl/json/fabric_state.h"

#include <numeric>

#include "ctrl/json/commands.h"
#include "ctrl/json/fabric_members.h"
#include "ctrl/json/fabric_names.h"

namespace urnic::ctrl {
namespace {

/// A fabric at one instant.
class FabricReading {
 public:
  explicit FabricReading(const Request& request) : layout_(request.fabric().layout()) {
    request.control.call([&] {
      status_ = request.fabric().status();
      wall_ = request.fabric().pace().wall;
    });
  }

  [[nodiscard]] std::vector<fabric::PortId> all_ports() const {
    std::vector<fabric::PortId> ids;
    for (const fabric::Layout::Node& node : layout_.nodes()) {
      ids.insert(ids.end(), node.ports.begin(), node.ports.end());
    }
    return ids;
  }

  [[nodiscard]] Json times_and_ports(std::span<const fabric::PortId> ids) const {
    Json ports = Json::array();
    for (const fabric::PortId id : ids) ports.push_back(port(id));
    return {{"fabric_ns", status_.now.count()},
            {"wall_ns", wall_.count()},
            {"ports", std::move(ports)}};
  }

  [[nodiscard]] Json summed_counters(std::span<const fabric::PortId> ids) const {
    Json sums = Json::object();
    for (const auto& [name, counter] : fabric::kPortCounters) {
      uint64_t sum = 0;
      for (const fabric::PortId id : ids) sum += status_.ports[id].counters.*counter;
      sums[std::string(name)] = sum;
    }
    return sums;
  }

  [[nodiscard]] Json one_switch(fabric::NodeId node) const {
    const fabric::SwitchSettings& settings = layout_.switch_settings(node);
    Json row{{"name", settings.name}, {"state", status_.node_faults[node].is_down ? "down" : "up"}};
    row.update(switch_members(settings));
    row["fault"] = fault(status_.node_faults[node]);
    return row;
  }

 private:
  static Json fault(const fabric::Fault& fault) {
    return fault == fabric::Fault{} ? Json() : fault_members(fault);
  }

  [[nodiscard]] Json port(fabric::PortId id) const {
    const fabric::Layout::Port& wired = layout_.ports()[id];
    const fabric::PortStatus& now = status_.ports[id];
    return {{"name", wired.name},
            {"node", layout_.nodes()[wired.node].name},
            {"peer", layout_.nodes()[layout_.neighbour(id)].name},
            {"state", now.is_up ? "up" : "down"},
            {"rate_gbps", now.link.rate_gbps},
            {"delay_ns", now.link.delay.count()},
            {"fault", fault(status_.link_faults[fabric::link_of(id)])},
            {"queue_bytes", std::reduce(now.queue_bytes.begin(), now.queue_bytes.end())},
            {"peak_queue_bytes", now.peak_queue_bytes},
            {"paused", priorities_in(now.paused)},
            {"by_priority", {{"queue_bytes", now.queue_bytes}, {"tx_packets", now.tx_packets}}},
            {"counters", summed_counters({&id, 1})}};
  }

  const fabric::Layout& layout_;
  fabric::Status status_;
  fabric::Time wall_{};
};

Json list_fabric_parts(const Request& request) {
  const fabric::Layout& layout = request.fabric().layout();
  std::optional<fabric::NodeId> only;
  if (request.has("switch")) only = switch_named(layout, request.text("switch"));
  const FabricReading reading(request);
  Json switches = Json::array();
  for (fabric::NodeId node = layout.nics().size(); node < layout.nodes().size(); ++node) {
    if (!only || node == *only) switches.push_back(reading.one_switch(node));
  }
  Json result = reading.times_and_ports(only ? layout.nodes()[*only].ports : reading.all_ports());
  result["switches"] = std::move(switches);
  return result;
}

}  // namespace

Json count_fabric_part(const Request& request, std::span<const fabric::PortId> ports) {
  const FabricReading reading(request);
  return {{"name", request.text("device")},
          {"counters", reading.summed_counters(ports)},
          {"fabric", reading.times_and_ports(ports)}};
}

Json count_fabric_of_devices(const Request& request) {
  const FabricReading reading(request);
  if (!request.has("device")) return reading.times_and_ports(reading.all_ports());
  std::vector<fabric::PortId> own;
  if (const auto nic = request.adapter().fabric_node()) own.push_back(fabric::port_of_nic(*nic));
  return reading.times_and_ports(own);
}

std::span<const JsonCommand> fabric_state_commands() {
  static constexpr JsonCommand kRows[] = {
      {"fabric.list", list_fabric_parts, Caller::kAnyone},
  };
  return kRows;
}

}  // namespace urnic::ctrl
