// The page's tables. Each has a limited number of rows, and says how many it leaves out.
#pragma once

#include "cli/client/control_client.h"
#include "cli/report/markup.h"

namespace urnic::cli {

Markup tabulate_flows(const Json& data);
Markup tabulate_ports(const Json& data);
Markup tabulate_nics(const Json& data);
Markup tabulate_switches(const Json& data);
Markup tabulate_faults(const Json& data);

}  // namespace urnic::cli
