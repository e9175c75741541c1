// The command that `urnic run` or `urnic exec` starts, and their own exit statuses.
#pragma once

#include <string>
#include <vector>

namespace urnic::cli {

/// A program and its arguments. Never empty.
using Command = std::vector<std::string>;

/// `run` and `exec` pass on their command's status, so they keep this one for their own failures.
inline constexpr int kLauncherFailedStatus = 125;
/// The command succeeded, but a check that was asked for did not.
inline constexpr int kCheckFailedStatus = 66;

}  // namespace urnic::cli
