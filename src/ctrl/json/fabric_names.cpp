#include "ctrl/json/fabric_names.h"

#include <fmt/format.h>

#include "config/types/spelling.h"

namespace urnic::ctrl {
namespace {

[[noreturn]] void refuse_name(std::string_view kind, std::string_view name,
                              const std::vector<std::string>& known) {
  throw abi::Error(ENODEV,
                   fmt::format("there is no {} '{:.130}'; the nearest is {}, and `urnic fabric` "
                               "lists them all",
                               kind, name, config::nearest_word(name, known)));
}

std::vector<std::string> switch_names(const fabric::Layout& layout) {
  std::vector<std::string> names;
  for (const fabric::SwitchSettings& one : layout.topology().switches) names.push_back(one.name);
  return names;
}

}  // namespace

fabric::PortId port_named(const fabric::Layout& layout, std::string_view name) {
  if (const std::optional<fabric::PortId> port = layout.find_port(name)) return *port;
  const std::optional<fabric::NodeId> node = layout.find_node(name);
  if (node && layout.is_nic(*node)) return fabric::port_of_nic(*node);
  std::vector<std::string> known;
  for (const fabric::Layout::Port& port : layout.ports()) known.push_back(port.name);
  refuse_name("port", name, known);
}

fabric::NodeId switch_named(const fabric::Layout& layout, std::string_view name) {
  const std::optional<fabric::NodeId> node = layout.find_node(name);
  if (node && !layout.is_nic(*node)) return *node;
  refuse_name("switch", name, switch_names(layout));
}

std::optional<std::vector<fabric::PortId>> ports_in_place_of_device(const Request& request) {
  if (!request.has("device")) return std::nullopt;
  const std::string& name = request.text("device");
  if (name.find(':') != std::string::npos) {
    return std::vector{port_named(request.fabric().layout(), name)};
  }
  if (!request.has_fabric()) return std::nullopt;
  const fabric::Layout& layout = request.fabric().layout();
  const std::optional<fabric::NodeId> node = layout.find_node(name);
  if (node && !layout.is_nic(*node)) return layout.nodes()[*node].ports;
  try {
    find_adapter(request.adapters, name);
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(), fmt::format("{}. The nearest switch is {}", error.what(),
                                               config::nearest_word(name, switch_names(layout))));
  }
  return std::nullopt;
}

}  // namespace urnic::ctrl
