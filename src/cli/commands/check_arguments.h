// --check and the options that go with it, which `urnic run` and `urnic exec` share.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/check/check_options.h"

namespace urnic::cli {

void add_check_options(CLI::App& app, CheckOptions& options);

}  // namespace urnic::cli
