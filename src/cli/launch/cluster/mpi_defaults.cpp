#include "cli/launch/cluster/mpi_defaults.h"

#include <algorithm>
#include <cstdlib>

#include "cli/launch/process/environment.h"
#include "cli/launch/run/private_directory.h"

namespace urnic::cli {
namespace {

constexpr const char* kOpenMpiHostFile = "open-mpi.hosts";
constexpr const char* kMpichHostFile = "mpich.hosts";

struct MpiDefault {
  const char* name;
  std::string value;
  std::vector<const char*> rivals;  ///< variables with which the user has made this choice too
};

/// The files of an enclosing cluster are not the user's choice.
bool is_set_by_user(const char* name) {
  const char* value = std::getenv(name);
  const char* enclosing = std::getenv(kClusterVariable);
  return value != nullptr &&
         (enclosing == nullptr || !std::string_view(value).starts_with(enclosing));
}

/// A list of components that names UCX, or that excludes only others as "^openib" does, is no
/// choice against UCX.
bool is_rival_choice(const char* name) {
  if (!is_set_by_user(name)) return false;
  const std::string_view value = std::getenv(name);
  return value.starts_with('^') == (value.find("ucx") != std::string_view::npos);
}

/// Open MPI 4's launcher reads OMPI_MCA_ variables, Open MPI 5's PRTE_MCA_, and MPICH's HYDRA_.
std::vector<MpiDefault> mpi_defaults(const std::filesystem::path& folder) {
  return {
      {"OMPI_MCA_orte_default_hostfile", folder / kOpenMpiHostFile},
      {"PRTE_MCA_prte_default_hostfile", folder / kOpenMpiHostFile},
      {"HYDRA_HOST_FILE", folder / kMpichHostFile},
      // The ranks have the environment already. A copy would bring the first host's addresses.
      {"HYDRA_ENV", "none"},
      // Each host has one slot, and takes its share of any further ranks.
      {"OMPI_MCA_rmaps_base_oversubscribe", "1", {"OMPI_MCA_rmaps_base_no_oversubscribe"}},
      {"PRTE_MCA_rmaps_default_mapping_policy",
       "slot:oversubscribe",
       {"OMPI_MCA_rmaps_base_mapping_policy"}},
      // Every host would bind its first rank to the machine's first core.
      {"OMPI_MCA_hwloc_base_binding_policy", "none", {"PRTE_MCA_hwloc_default_binding_policy"}},
      {"PRTE_MCA_hwloc_default_binding_policy", "none", {"OMPI_MCA_hwloc_base_binding_policy"}},
      // Concurrent runs have the same host names, user and process numbers, so their session
      // folders would clash in /tmp.
      {"OMPI_MCA_orte_tmpdir_base", "/dev/shm"},
      {"PRTE_MCA_prte_tmpdir_base", "/dev/shm"},
      // The run's user is root.
      {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
      {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
      // Debian's configuration file excludes UCX. These exclusions replace its own.
      {"OMPI_MCA_pml", "^cm", {"OMPI_MCA_btl", "OMPI_MCA_mtl"}},
      {"OMPI_MCA_osc", "^pt2pt", {"OMPI_MCA_btl", "OMPI_MCA_pml"}},
      // With more ranks than cores, a rank would spin on the lock for whole time slices while UCX's
      // own thread, which holds it, makes connections.
      {"UCX_USE_MT_MUTEX", "y"},
      // TCP would pass the fabric by, and UCX prefers it to a slow link.
      {"UCX_TLS", "^tcp", {"UCX_NET_DEVICES"}},
  };
}

/// Within a job of Slurm, the launchers would take the hosts of its allocation, and use its means
/// to start ranks.
std::vector<MpiDefault> defaults_under_slurm() {
  return {{"OMPI_MCA_ras", "^slurm"}, {"OMPI_MCA_plm", "^slurm"},
          {"PRTE_MCA_ras", "^slurm"}, {"PRTE_MCA_plm", "^slurm"},
          {"HYDRA_RMK", "user"},      {"HYDRA_LAUNCHER", "ssh", {"HYDRA_BOOTSTRAP"}}};
}

}  // namespace

void set_mpi_defaults(const Roster& hosts, const std::filesystem::path& folder) {
  std::string for_open_mpi;
  std::string for_mpich;
  for (const RosterEntry& host : hosts) {
    for_open_mpi += host.name + " slots=1\n";
    for_mpich += host.name + '\n';
  }
  write_run_file(folder / kOpenMpiHostFile, for_open_mpi);
  write_run_file(folder / kMpichHostFile, for_mpich);

  std::vector<MpiDefault> defaults = mpi_defaults(folder);
  if (std::getenv("SLURM_JOBID") != nullptr) {
    std::ranges::move(defaults_under_slurm(), std::back_inserter(defaults));
  }
  // UCX makes two paths on a port of 400 Gb/s. With several such ports, release 1.22 pairs the
  // paths wrongly and aborts, and release 1.13 leaves all ports but the first idle.
  if (std::ranges::any_of(hosts, [](const auto& host) { return host.addresses.size() > 1; })) {
    defaults.push_back({"UCX_IB_NUM_PATHS", "1"});
  }
  // All are judged before any is set, since one can be another's rival.
  std::erase_if(defaults, [](const MpiDefault& setting) {
    return is_set_by_user(setting.name) || std::ranges::any_of(setting.rivals, is_rival_choice);
  });
  for (const MpiDefault& setting : defaults) set_variable(setting.name, setting.value);
}

}  // namespace urnic::cli
