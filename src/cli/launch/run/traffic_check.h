// --require-traffic: whether a run's programs moved anything over RoCE, and if not, how far they
// got.
#pragma once

#include <optional>
#include <string>

namespace urnic::cli {

/// Nothing if a program's QP has accepted a RoCE packet. Otherwise the reason, and the likely way
/// out.
std::optional<std::string> explain_missing_traffic(const std::string& socket, bool has_netns);

}  // namespace urnic::cli
