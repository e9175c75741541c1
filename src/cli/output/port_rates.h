// The rates of a fabric's ports, for `urnic top`.
#pragma once

#include "cli/client/control_client.h"

namespace urnic::cli {

/// Compares two readings of the member "fabric" of `stats`. The result has the `seconds` of fabric
/// time between them, its `slowdown`, the number of `active_ports`, and up to `limit` of the
/// `ports`, busiest first. An idle port that is up is listed only `with_idle`.
Json port_rates(const Json& before, const Json& now, size_t limit, bool with_idle);

}  // namespace urnic::cli
