// Draws the hosts and switches in tiers as SVG. As on a network weather map, each half of a link
// shows what the port at that end sent.
#pragma once

#include "cli/client/control_client.h"
#include "cli/report/markup.h"

namespace urnic::cli {

Markup draw_topology(const Json& data);

}  // namespace urnic::cli
