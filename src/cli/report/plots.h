// The page's plots over time: which there are, and which flows and ports each shows.
#pragma once

#include "cli/client/control_client.h"
#include "cli/report/markup.h"

namespace urnic::cli {

Markup make_plots(const Json& data);

}  // namespace urnic::cli
