// The commands of docs/reference/control-protocol.md. Each runs on its connection's thread, takes
// the control lock only to read or change a device, and returns the reply's result or throws. To
// add a command, add its function and its row to the file of its family.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "ctrl/json/request.h"

namespace urnic::ctrl {

enum class Caller : uint8_t { kOperator, kAnyone };

struct JsonCommand {
  std::string_view name;
  Json (*run)(const Request&);
  Caller caller;
};

std::span<const JsonCommand> device_commands();
std::span<const JsonCommand> capture_commands();
std::span<const JsonCommand> flow_commands();
std::span<const JsonCommand> object_commands();
std::span<const JsonCommand> connection_commands();
std::span<const JsonCommand> fault_commands();
std::span<const JsonCommand> fabric_state_commands();
std::span<const JsonCommand> fabric_fault_commands();
std::span<const JsonCommand> management_commands();
std::span<const JsonCommand> fabric_report_commands();

inline constexpr std::array kCommandFamilies{
    device_commands,       capture_commands,      flow_commands,       object_commands,
    connection_commands,   fault_commands,        management_commands, fabric_state_commands,
    fabric_fault_commands, fabric_report_commands};

}  // namespace urnic::ctrl
