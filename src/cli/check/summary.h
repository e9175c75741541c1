// What a check prints at the end of the run.
#pragma once

#include "cli/check/results.h"

namespace urnic::cli {

/// Prints nothing for a clean run, or one line if it suppressed something or checked nothing.
void print_check_summary(const CheckResults& results, const Suppressions& suppressions);

}  // namespace urnic::cli
