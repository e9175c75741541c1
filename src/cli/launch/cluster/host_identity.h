// What tells one host from another. Middleware compares these to decide whether a peer is on its
// own machine, and would then use shared memory in place of RoCE.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/launch/cluster/hosts.h"

namespace urnic::cli {

// Both change this process's mount namespace, put the files that they mount in `folder`, and throw
// abi::Error.

/// Makes the names of the hosts and their devices resolve.
void mount_host_names(const std::vector<Host>& hosts, const std::filesystem::path& folder);

/// Gives this process a host name, a boot id, a machine id, IPC objects and a /dev/shm of its own.
void assume_identity(const std::string& name, const std::filesystem::path& folder);

}  // namespace urnic::cli
