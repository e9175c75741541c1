#include "cli/launch/cluster/host_identity.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>

#include "abi/fd.h"
#include "cli/launch/namespaces/mounts.h"
#include "cli/launch/process/installation.h"
#include "cli/launch/run/private_directory.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

/// Shows `text` in place of the file `target`, if the machine has that file.
void overlay_file(const fs::path& target, std::string_view text, const fs::path& folder) {
  if (!fs::is_regular_file(target)) return;
  write_run_file(folder / target.filename(), text);
  bind_tree(folder / target.filename(), target);
}

/// The lines of a file that have none of these words.
std::string lines_without(const fs::path& path, const std::set<std::string>& unwanted) {
  std::ifstream file(path);
  std::string kept;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    bool is_wanted = true;
    for (std::string word; is_wanted && words >> word;) is_wanted = !unwanted.contains(word);
    if (is_wanted) kept += line + '\n';
  }
  return kept;
}

/// The folders that the run or its command need are kept, if they are below it.
void cover_shared_memory(const fs::path& run_folder) {
  if (!fs::is_directory("/dev/shm")) return;
  const fs::path shared_memory = fs::canonical("/dev/shm");
  std::vector<std::pair<fs::path, abi::Fd>> kept;
  std::vector<fs::path> needs{run_folder, ".", find_self(), find_shim()};
  for (const char* variable : {"TMPDIR", "HOME"}) {
    if (const char* folder = std::getenv(variable)) needs.emplace_back(folder);
  }
  for (const fs::path& needed : needs) {
    std::error_code unknown;
    const fs::path below = fs::canonical(needed, unknown).lexically_relative(shared_memory);
    if (below.empty() || below == "." || *below.begin() == "..") continue;
    const fs::path top = shared_memory / *below.begin();
    kept.emplace_back(top, ::open(top.c_str(), O_PATH | O_CLOEXEC));
  }
  cover_with_tmpfs(shared_memory, S_ISVTX | ACCESSPERMS);
  for (const auto& [path, original] : kept) {
    const fs::path source = fmt::format("/proc/self/fd/{}", original.get());
    if (fs::is_directory(source) && fs::create_directory(path)) bind_tree(source, path);
  }
}

}  // namespace

void mount_host_names(const std::vector<Host>& hosts, const fs::path& folder) {
  std::string table = "127.0.0.1 localhost\n";
  std::set<std::string> names;
  for (const Host& host : hosts) {
    for (const config::DeviceSettings& device : host.devices) {
      table += fmt::format("{} {}\n", main_address(device).to_string(), device.name);
      names.insert(device.name);
    }
  }
  table += lines_without("/etc/hosts", names);
  if (!fs::exists("/etc/hosts")) {
    make_extensible("/etc");
    // A write through a dangling link would make a file on the machine.
    fs::remove("/etc/hosts");
    write_run_file("/etc/hosts", table);
  }
  overlay_file("/etc/hosts", table, folder);
  // The machine's resolver daemons, and nscd, would answer from the machine's own table.
  overlay_file("/etc/nsswitch.conf",
               lines_without("/etc/nsswitch.conf", {"hosts:"}) + "hosts: files\n", folder);
  std::error_code unknown;
  if (fs::is_socket("/var/run/nscd/socket", unknown)) cover_with_tmpfs("/var/run/nscd");
}

void assume_identity(const std::string& name, const fs::path& folder) {
  abi::checked(::unshare(CLONE_NEWUTS | CLONE_NEWIPC),
               "cannot make UTS and IPC namespaces (see the sysctls user.max_uts_namespaces and "
               "user.max_ipc_namespaces)");
  abi::checked(::sethostname(name.data(), name.size()), "cannot set the host name");
  overlay_file("/etc/hostname", name + '\n', folder);

  // Each read of this file gives a new UUID.
  std::string id;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/uuid"), id)) {
    throw abi::system_error("cannot read /proc/sys/kernel/random/uuid");
  }
  overlay_file("/proc/sys/kernel/random/boot_id", id + '\n', folder);
  std::erase(id, '-');
  overlay_file("/etc/machine-id", id + '\n', folder);

  cover_shared_memory(folder);
  // This is only a view of the IPC namespace's queues, which a kernel may lack.
  if (fs::is_directory("/dev/mqueue")) ::mount("mqueue", "/dev/mqueue", "mqueue", 0, nullptr);
}

}  // namespace urnic::cli
