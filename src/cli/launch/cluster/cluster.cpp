#include "cli/launch/cluster/cluster.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>

#include <array>

#include "cli/launch/cluster/host_identity.h"
#include "cli/launch/cluster/mpi_defaults.h"
#include "cli/launch/cluster/remote_shell.h"
#include "cli/launch/namespaces/mount_namespace.h"
#include "cli/launch/namespaces/mounts.h"
#include "cli/launch/namespaces/network_namespace.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/installation.h"
#include "cli/output/run_log.h"
#include "config/host_interface.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

/// A keeper's report that its host is up. Any other report is the reason why it is not.
constexpr std::string_view kHostIsUp = "\n";

/// Whatever the umask, since the command may change user.
fs::path make_open_folder(fs::path path) {
  fs::create_directory(path);
  abi::checked(::chmod(path.c_str(), S_IRWXU | S_IRGRP | S_IXGRP | S_IROTH | S_IXOTH),
               "cannot open a folder of the run to other users");
  return path;
}

/// All namespaces share the kernel's limit of 1,024 learned neighbours, which 33 hosts can reach.
/// Permanent ones do not count.
void introduce_neighbours(const config::DeviceSettings& device, const std::vector<Host>& hosts) {
  std::vector<config::StaticNeighbour> neighbours;
  for (const Host& host : hosts) {
    for (const config::DeviceSettings& other : host.devices) {
      const wire::IpAddress& address = main_address(other);
      const auto is_beside = [&](const config::Address& own) { return own.covers(address); };
      if (other.name != device.name && address.is_ipv4() &&
          std::ranges::any_of(device.addresses, is_beside)) {
        neighbours.push_back({address, other.mac});
      }
    }
  }
  config::add_host_neighbours(device.netdev, neighbours);
}

/// What a keeper needs to make its host.
struct HostSetup {
  const std::vector<Host>& all;
  const Host& host;
  size_t first_port;  ///< on the bridge
  fs::path socket;
  const std::vector<fs::path>& socket_names;
};

/// Returns the process that serves the devices' files, if there is one.
std::unique_ptr<Child> become_host(const HostSetup& setup) {
  enter_bridged_network(setup.host.devices, setup.first_port);
  for (const config::DeviceSettings& device : setup.host.devices) {
    introduce_neighbours(device, setup.all);
  }
  enter_mount_namespace();
  for (const fs::path& name : setup.socket_names) bind_tree(setup.socket, name);
  const fs::path own_files = fs::path(setup.socket).replace_extension();
  fs::create_directory(own_files);
  assume_identity(setup.host.name, own_files);
  // A job would otherwise take the machine's NIC, and pass the cluster's network by.
  return mount_device_files(setup.socket, KernelDevices::kHidden, [&](const std::string& warning) {
    // Every host has the same warnings.
    if (setup.first_port == 0) remark(warning + " on the hosts");
  });
}

/// The life of a keeper.
void keep_host(const HostSetup& setup, const abi::Fd& report) {
  try {
    const std::unique_ptr<Child> file_server = become_host(setup);
    abi::write_text(report.get(), kHostIsUp);
    while (true) ::pause();
  } catch (const std::exception& error) {
    abi::write_text(report.get(), error.what());
  }
}

void await_host(const Host& host, const abi::Fd& report) {
  std::array<char, 1024> text{};
  const ssize_t length = abi::checked(
      TEMP_FAILURE_RETRY(::read(report.get(), text.data(), text.size())), "cannot wait for a host");
  const std::string_view said(text.data(), length);
  if (said == kHostIsUp) return;
  throw abi::Error(ECHILD, fmt::format("cannot start {}: {}", host.name,
                                       said.empty() ? "its process was killed" : said));
}

}  // namespace

Cluster::Cluster(const std::vector<Host>& hosts, const PrivateDirectory& directory,
                 const std::vector<fs::path>& socket_names)
    : folder_(make_open_folder(directory.outer_path() / "cluster")) {
  add_bridge();
  mount_host_names(hosts, directory.path());
  // All the hosts start at once.
  std::vector<abi::Fd> reports;
  size_t first_port = 0;
  for (const Host& host : hosts) {
    Pipe report;
    const HostSetup setup{hosts, host, first_port, directory.path() / host.socket, socket_names};
    const Child& keeper = keepers_.emplace_back([&] { keep_host(setup, report.writer); });
    reports.push_back(std::move(report.reader));
    first_port += host.devices.size();
    RosterEntry& entry = roster_.emplace_back(RosterEntry{host.name, keeper.pid()});
    for (const config::DeviceSettings& device : host.devices) {
      entry.device_names.push_back(device.name);
    }
    entry.addresses = main_addresses(host.devices);
  }
  for (size_t index = 0; index < hosts.size(); ++index) await_host(hosts[index], reports[index]);
  write_roster(folder_, roster_);

  const fs::path programs = make_open_folder(folder_ / "bin");
  fs::create_symlink(find_self(), programs / "urnic");
  for (const char* name : kRemoteShellNames) fs::create_symlink(find_self(), programs / name);
}

void Cluster::enter_first_host() const {
  std::vector<std::string> names;
  for (const RosterEntry& host : roster_) names.push_back(host.name);
  set_mpi_defaults(roster_, folder_);
  set_variable("URNIC_HOSTS", fmt::to_string(fmt::join(names, " ")));
  set_variable(kClusterVariable, folder_);
  const char* path = std::getenv("PATH");
  set_variable("PATH", fmt::format("{}:{}", (folder_ / "bin").string(),
                                   path != nullptr ? path : "/usr/bin:/bin"));
  enter_host(roster_.front());
}

}  // namespace urnic::cli
