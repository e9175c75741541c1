// The hosts of `urnic run --hosts`, while they run.
//
// Each host is a set of network, UTS, IPC and mount namespaces, which a keeper process makes and
// then holds. All hosts share the run's user and PID namespaces with the daemon, which so reaches
// their programs' memory as it does on one machine.
#pragma once

#include <filesystem>
#include <list>
#include <vector>

#include "cli/launch/cluster/hosts.h"
#include "cli/launch/cluster/roster.h"
#include "cli/launch/process/process.h"
#include "cli/launch/run/private_directory.h"

namespace urnic::cli {

class Cluster {
 public:
  /// Starts the hosts, or throws abi::Error. This process must have one thread, and network and
  /// mount namespaces of its own. The daemon must be ready.
  ///
  /// `socket_names` are the paths of the daemon's main socket. On each host they lead to that
  /// host's socket instead, so a launcher may copy the environment from one host to another.
  Cluster(const std::vector<Host>& hosts, const PrivateDirectory& directory,
          const std::vector<std::filesystem::path>& socket_names);

  /// For the process that is about to become the run's command. It also sets the variables by which
  /// `urnic on` and MPI's launchers find the hosts.
  void enter_first_host() const;

 private:
  std::filesystem::path folder_;
  std::list<Child> keepers_;
  Roster roster_;
};

}  // namespace urnic::cli
