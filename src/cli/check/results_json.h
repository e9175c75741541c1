// The file of --check-json. docs/reference/check-reports.md describes it.
#pragma once

#include <string>

#include "cli/check/results.h"

namespace urnic::cli {

std::string results_as_json(const CheckResults& results, const Suppressions& suppressions,
                            int command_status);

}  // namespace urnic::cli
