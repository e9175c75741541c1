#include "cli/launch/cluster/roster.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "abi/fd.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/run/private_directory.h"

namespace urnic::cli {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RosterEntry, name, keeper, device_names, addresses)

namespace {

namespace fs = std::filesystem;

constexpr const char* kRosterFile = "roster.json";

/// The keepers' numbers mean something only in the namespace that the roster was written in.
std::string own_pid_namespace() {
  std::error_code unknown;
  return fs::read_symlink("/proc/self/ns/pid", unknown);
}

[[noreturn]] void fail_to_enter(const RosterEntry& host) {
  const int code = errno;
  std::string way_out;
  if (code == EACCES || code == EPERM) {
    way_out = "; only the run's root can change host, so change user or drop rights after that";
  } else if (code == ENOENT) {
    way_out = fmt::format("; process {}, which kept the host, has been killed", host.keeper);
  }
  throw abi::Error(code, abi::system_error("cannot enter " + host.name, code).what() + way_out);
}

abi::Fd open_of_keeper(const RosterEntry& host, const char* entry) {
  const std::string path = fmt::format("/proc/{}/{}", host.keeper, entry);
  abi::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_to_enter(host);
  return file;
}

}  // namespace

void write_roster(const fs::path& folder, const Roster& roster) {
  const nlohmann::json file{{"pid_namespace", own_pid_namespace()}, {"hosts", roster}};
  write_run_file(folder / kRosterFile, file.dump());
}

Roster read_roster() {
  const char* folder = std::getenv(kClusterVariable);
  if (folder == nullptr) {
    throw abi::Error(ENOENT, fmt::format("there is no cluster here, since {} is not set; use this "
                                         "within `urnic run --hosts N` or `--fabric FILE`",
                                         kClusterVariable));
  }
  try {
    const auto file = nlohmann::json::parse(std::ifstream(fs::path(folder) / kRosterFile));
    if (file.at("pid_namespace") == own_pid_namespace()) return file.at("hosts").get<Roster>();
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch): reported below.
  }
  throw abi::Error(ENOENT, fmt::format("this process is not in the cluster that {} names ({}); use "
                                       "this within that run's command, while the run lasts",
                                       kClusterVariable, folder));
}

const RosterEntry& find_host(const Roster& roster, const std::string& name) {
  std::vector<std::string_view> names;
  for (const RosterEntry& host : roster) {
    if (std::ranges::count(host.device_names, name) != 0 ||
        std::ranges::count(host.addresses, name) != 0) {
      return host;
    }
    names.emplace_back(host.name);
  }
  throw abi::Error(ENOENT, fmt::format("there is no host '{}'; the cluster has {}", name,
                                       fmt::join(names, ", ")));
}

void enter_host(const RosterEntry& host) {
  std::error_code unknown;
  const fs::path directory = fs::current_path(unknown);
  const abi::Fd open_directory(::open("/proc/self/cwd", O_PATH | O_CLOEXEC));
  for (const char* kind : {"ns/net", "ns/uts", "ns/ipc", "ns/mnt"}) {
    if (::setns(open_of_keeper(host, kind).get(), 0) != 0) fail_to_enter(host);
  }
  // Joining a mount namespace leads to its root. Only the path leads on to the host's own mounts,
  // but a directory may have no path that this user can follow.
  if (::chdir(directory.c_str()) != 0 && ::fchdir(open_directory.get()) != 0) {
    abi::checked(::chdir("/"), "cannot enter the root directory");
  }
  // Some shells set this once, and pass it on.
  if (std::getenv("HOSTNAME") != nullptr) set_variable("HOSTNAME", host.name);
  export_addresses(host.addresses);
}

}  // namespace urnic::cli
