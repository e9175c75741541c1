// The machine's own programs that set up a run, such as `ip`.
#pragma once

#include <optional>
#include <string>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Looks in PATH, and then in the administrator's folders, which an ordinary user's PATH may lack.
std::optional<std::string> find_system_program(const std::string& name);

/// Runs `command` without the shim, with `input` on its standard input, and keeps its output from
/// the user. If it fails, returns how it ended and its first line.
std::optional<std::string> run_system_program(const Command& command, std::string_view input,
                                              const SignalQueue& signals);

}  // namespace urnic::cli
