// How a process in a cluster finds the hosts, and moves to one. `urnic run` writes the roster to
// the folder that $URNIC_CLUSTER names.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "abi/socket.h"

namespace urnic::cli {

using abi::kClusterVariable;

struct RosterEntry {
  std::string name;
  pid_t keeper;  ///< a process that has the host's namespaces
  // For each of the host's devices.
  std::vector<std::string> device_names;
  std::vector<std::string> addresses;
};

using Roster = std::vector<RosterEntry>;

void write_roster(const std::filesystem::path& folder, const Roster& roster);
/// Throws abi::Error unless this process is in a cluster.
Roster read_roster();

/// Takes a name or an address of the host or of one of its devices. Throws abi::Error.
const RosterEntry& find_host(const Roster& roster, const std::string& name);

/// Moves this process, which must have one thread, to the host. It keeps its working directory, and
/// its environment but for the variables that describe the host. Throws abi::Error.
void enter_host(const RosterEntry& host);

}  // namespace urnic::cli
