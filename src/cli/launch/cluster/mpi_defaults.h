// The settings with which a plain `mpirun` spreads its ranks over a cluster and uses RoCE.
#pragma once

#include <filesystem>

#include "cli/launch/cluster/roster.h"

namespace urnic::cli {

/// Writes a host file to `folder`, and sets the variables of Open MPI, MPICH and UCX that the user
/// has not. A launcher's command line overrides them all.
void set_mpi_defaults(const Roster& hosts, const std::filesystem::path& folder);

}  // namespace urnic::cli
