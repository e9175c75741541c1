// The machine's own programs that set up a run, such as `newuidmap`.
#pragma once

#include <optional>
#include <string>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Looks in PATH, and then in the administrator's folders, which an ordinary user's PATH may lack.
std::optional<std::string> find_system_program(const std::string& name);

/// Runs `command` without the shim, and hides its output from the user. If the command fails,
/// returns how it ended and its first line of output.
std::optional<std::string> run_system_program(const Command& command, const SignalQueue& signals);

}  // namespace urnic::cli
