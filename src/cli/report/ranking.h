// Which flows and ports come first on the page, which has room for only some of a large fabric's.
#pragma once

#include <string_view>
#include <vector>

#include "cli/client/control_client.h"

namespace urnic::cli {

struct RankedFlow {
  const Json* flow;
  std::string_view role;  ///< "victim", "at bottleneck" or empty
};

/// Every flow: the two slowest victims, the fastest and slowest at the bottleneck, the other
/// victims and flows at the bottleneck, and then the rest by size.
std::vector<RankedFlow> rank_flows(const Json& data);

/// The ports that sent or dropped a frame: the bottleneck, other congested ports, those that
/// dropped frames or were paused, and then the rest by load.
std::vector<const Json*> rank_ports(const Json& data);

}  // namespace urnic::cli
