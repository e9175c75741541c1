// The commands that order a link or a switch of the fabric to fail: fault.link and fault.switch.
#include <fmt/format.h>

#include "config/fabric/quantities.h"
#include "ctrl/explain/explainer.h"
#include "ctrl/json/commands.h"
#include "ctrl/json/fabric_names.h"

namespace urnic::ctrl {
namespace {

/// Gives an error of `action` the `subject` as its start.
template <typename Action>
auto concerning(std::string_view subject, const Action& action) {
  try {
    return action();
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(), fmt::format("{}: {}", subject, error.what()));
  }
}

/// `fault`, with the changes that the request names.
fabric::Fault changed_by(const Request& request, fabric::Fault fault) {
  if (!request.has("state") && !request.has("rate") && !request.has("delay") &&
      !request.has("loss")) {
    throw abi::Error(EINVAL, "give a state (down, up or clear), a rate, a delay or a loss");
  }
  if (request.has("state")) {
    const std::string& state = request.text("state");
    if (state != "down" && state != "up" && state != "clear") {
      throw abi::Error(EINVAL, fmt::format("the state '{:.40}' is none of down, up, clear", state));
    }
    if (state == "clear") fault = {};
    fault.is_down = state == "down";
  }
  const auto read = [&](const char* key, auto& variable, const auto& parse) {
    if (request.has(key)) variable = concerning(key, [&] { return parse(request.text(key)); });
  };
  read("rate", fault.rate_gbps, config::parse_rate_gbps);
  read("delay", fault.added_delay, config::parse_delay);
  read("loss", fault.loss, config::parse_chance);
  return fault;
}

/// Refuses the faults in `status` if they take one of the `ports` past a link's limits, or if
/// `changed` has a rate that is above all of theirs.
void check_faulty_links(const fabric::Layout& layout, const fabric::Status& status,
                        std::span<const fabric::PortId> ports, const fabric::Fault& changed) {
  double fastest_gbps = 0;
  for (const fabric::PortId id : ports) {
    const fabric::Layout::Port& port = layout.ports()[id];
    fastest_gbps = std::max(fastest_gbps, port.link.rate_gbps);
    fabric::LinkSettings link = port.link;
    for (const fabric::Fault& fault :
         {status.link_faults[fabric::link_of(id)], status.node_faults[port.node],
          status.node_faults[layout.neighbour(id)]}) {
      link.rate_gbps = std::min(link.rate_gbps, fault.rate_gbps.value_or(link.rate_gbps));
      link.delay += fault.added_delay;
    }
    concerning(port.name, [&] { config::check_bytes_in_flight(link); });
  }
  if (changed.rate_gbps.value_or(0) <= fastest_gbps) return;
  throw abi::Error(EINVAL, fmt::format("rate: a fault cannot make a link faster; give at most {}",
                                       config::rate_text(fastest_gbps)));
}

/// The lines go before the fault, so that they are there when a program reads the event.
void announce_fabric_fault(const Request& request, const fabric::Layout& layout,
                           std::span<const fabric::PortId> ports, const fabric::Status& status,
                           const std::string& subject, const fabric::Fault& fault) {
  const Adapter& adapter = *request.adapters.front();
  Journal& journal = adapter.explainer().journal();
  const std::string words = config::fault_text(fault);
  journal.add({.kind = Journal::Kind::kNotice,
               .device = adapter.name(),
               .names_device = false,
               .text = words.empty()
                           ? subject + " has no fault any more, on command"
                           : fmt::format("{} has a fault, on command: {}", subject, words)});
  for (const fabric::PortId id : ports) {
    const fabric::NodeId end = std::min(layout.ports()[id].node, layout.neighbour(id));
    if (!fault.is_down || !status.ports[id].is_up || !layout.is_nic(end)) continue;
    journal.add({.kind = Journal::Kind::kDevice,
                 .device = layout.nodes()[end].name,
                 .text = fmt::format("the port is down, since {} is down, on command", subject)});
  }
}

/// Changes `fault`, which is the one in `status` that all the `ports` share. False if it stays as
/// it was.
bool revise_fault(const Request& request, fabric::Status& status, fabric::Fault& fault,
                  std::span<const fabric::PortId> ports, const std::string& subject) {
  const fabric::Layout& layout = request.fabric().layout();
  const fabric::Fault before = std::exchange(fault, changed_by(request, fault));
  if (fault == before) return false;
  check_faulty_links(layout, status, ports, fault);
  announce_fabric_fault(request, layout, ports, status, subject, fault);
  return true;
}

Json fault_link(const Request& request) {
  dataplane::FabricControl& model = request.fabric();
  const fabric::PortId port = port_named(model.layout(), request.text("link"));
  request.control.call([&] {
    fabric::Status status = model.status();
    fabric::Fault& fault = status.link_faults[fabric::link_of(port)];
    const std::string subject = "the link " + model.layout().ports()[port].name;
    if (revise_fault(request, status, fault, {&port, 1}, subject)) {
      model.set_link_fault(fabric::link_of(port), fault);
    }
  });
  return Json::object();
}

Json fault_switch(const Request& request) {
  dataplane::FabricControl& model = request.fabric();
  const fabric::NodeId id = switch_named(model.layout(), request.text("switch"));
  const fabric::Layout::Node& node = model.layout().nodes()[id];
  request.control.call([&] {
    fabric::Status status = model.status();
    fabric::Fault& fault = status.node_faults[id];
    if (revise_fault(request, status, fault, node.ports, "the switch " + node.name)) {
      model.set_switch_fault(id, fault);
    }
  });
  return Json::object();
}

}  // namespace

std::span<const JsonCommand> fabric_fault_commands() {
  static constexpr JsonCommand kRows[] = {
      {"fault.link", fault_link, Caller::kOperator},
      {"fault.switch", fault_switch, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
