// `urnic events` and `urnic fault`: why things failed, and making them fail.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "cli/commands.h"

namespace urnic::cli {

/// Adds a subcommand that asks the daemon: its parent, name, summary and action.
using SubqueryMaker =
    std::function<CLI::App&(CLI::App&, const char*, const char*, const std::function<void()>&)>;

void add_fault_commands(CLI::App& app, const SubqueryMaker& add_query, const QueryOptions& query);

}  // namespace urnic::cli
