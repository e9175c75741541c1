// `urnic qp`, `cq`, `mr`, `connection` and `top`: what programs have made, and what it is doing.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "cli/commands.h"

namespace urnic::cli {

/// Makes a subcommand that takes --json and --socket, from its name, summary and action.
using QueryMaker = std::function<CLI::App&(const char*, const char*, const std::function<void()>&)>;

/// `query` is where those two options go.
void add_inspection_commands(const QueryMaker& make, const QueryOptions& query);

}  // namespace urnic::cli
