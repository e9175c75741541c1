#include "cli/launch/cluster/mpi_defaults.h"

#include <algorithm>
#include <cstdlib>

#include "cli/launch/cluster/roster.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/run/private_directory.h"

namespace urnic::cli {
namespace {

/// One setting, under the variables that the launchers have for it. If the user has set any of
/// those or of its `rivals`, none is set, since Open MPI 5 also reads release 4's variables.
struct MpiDefault {
  std::vector<std::pair<const char*, std::string>> variables;
  std::vector<const char*> rivals;
};

/// The files of an enclosing cluster are not the user's choice.
bool is_set_by_user(const char* name) {
  const char* value = std::getenv(name);
  const char* enclosing = std::getenv(kClusterVariable);
  return value != nullptr &&
         (enclosing == nullptr || !std::string_view(value).starts_with(enclosing));
}

std::vector<MpiDefault> mpi_defaults(const std::filesystem::path& folder) {
  const std::string open_mpi_hosts = folder / "open-mpi.hosts";
  return {
      {{{"OMPI_MCA_orte_default_hostfile", open_mpi_hosts},
        {"PRTE_MCA_prte_default_hostfile", open_mpi_hosts}}},
      {{{"HYDRA_HOST_FILE", folder / "mpich.hosts"}}},
      // The ranks have the environment already. A copy would bring the first host's addresses.
      {{{"HYDRA_ENV", "none"}}},
      // Each host has one slot, and takes its share of any further ranks.
      {{{"OMPI_MCA_rmaps_base_oversubscribe", "1"},
        {"PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe"}},
       {"OMPI_MCA_rmaps_base_no_oversubscribe"}},
      // Every host would bind its first rank to the machine's first core.
      {{{"OMPI_MCA_hwloc_base_binding_policy", "none"},
        {"PRTE_MCA_hwloc_default_binding_policy", "none"}}},
      // Concurrent runs have the same host names, user and process numbers, so their session
      // folders would clash in /tmp.
      {{{"OMPI_MCA_orte_tmpdir_base", "/dev/shm"}, {"PRTE_MCA_prte_tmpdir_base", "/dev/shm"}}},
      // The run's user is root.
      {{{"OMPI_ALLOW_RUN_AS_ROOT", "1"}}},
      {{{"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"}}},
      // Debian's configuration file excludes UCX. These exclusions replace its own.
      {{{"OMPI_MCA_pml", "^cm"}}, {"OMPI_MCA_btl", "OMPI_MCA_mtl"}},
      {{{"OMPI_MCA_osc", "^pt2pt"}}, {"OMPI_MCA_btl", "OMPI_MCA_pml"}},
      // TCP would pass the fabric by, and UCX prefers it to a slow link.
      {{{"UCX_TLS", "^tcp"}}, {"UCX_NET_DEVICES"}},
  };
}

}  // namespace

void set_mpi_defaults(const std::vector<std::string>& hosts, const std::filesystem::path& folder) {
  std::string for_open_mpi;
  std::string for_mpich;
  for (const std::string& host : hosts) {
    for_open_mpi += host + " slots=1\n";
    for_mpich += host + '\n';
  }
  write_run_file(folder / "open-mpi.hosts", for_open_mpi);
  write_run_file(folder / "mpich.hosts", for_mpich);

  std::vector<MpiDefault> defaults = mpi_defaults(folder);
  std::erase_if(defaults, [](const MpiDefault& setting) {
    return std::ranges::any_of(setting.rivals, is_set_by_user) ||
           std::ranges::any_of(setting.variables,
                               [](const auto& variable) { return is_set_by_user(variable.first); });
  });
  for (const MpiDefault& setting : defaults) {
    for (const auto& [name, value] : setting.variables) set_variable(name, value);
  }
}

}  // namespace urnic::cli
