// The stand-in for ssh and rsh in a cluster. A run puts links to `urnic` under those names first in
// PATH.
#pragma once

#include <array>
#include <string>
#include <vector>

namespace urnic::cli {

inline constexpr std::array kRemoteShellNames{"ssh", "rsh"};

/// Whether a program that was started as `path` is the stand-in.
bool is_remote_shell_name(const char* path);

/// Becomes a shell on the host that `arguments` name, or else returns ssh's status for a failure.
int act_as_remote_shell(const char* path, const std::vector<std::string>& arguments);

}  // namespace urnic::cli
