#include "cli/launch/namespaces/mount_namespace.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/mount.h>

#include "abi/socket.h"
#include "cli/launch/namespaces/mounts.h"
#include "cli/launch/namespaces/sysfs_server.h"
#include "cli/launch/process/environment.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

/// Where the daemon's files are while they are bound into place. Any directory that is not needed
/// meanwhile would do, as no other process has this namespace yet.
constexpr const char* kDaemonFiles = "/proc/fs";

/// A sysfs shows the network namespace that mounted it. Only the two directories that depend on
/// that are replaced, so that /sys/fs/cgroup and other mounts stay. The whole new sysfs remains
/// hidden below them, as the kernel lets a nested run mount one only while it does.
void mount_own_sysfs() {
  const unsigned long flags = restrictions_of("/sys");
  const fs::path whole = "/sys/class/sysfs";
  cover_with_tmpfs("/sys/class");
  fs::create_directory(whole);
  if (::mount("sysfs", whole.c_str(), "sysfs", flags, nullptr) != 0) {
    const int code = errno;
    unmount("/sys/class");
    throw abi::system_error("cannot mount sysfs", code);
  }
  bind_tree(whole / "devices", "/sys/devices");
  bind_tree(whole / "class", "/sys/class");
}

/// libibverbs leaves out a device whose node is missing.
void hide_kernel_devices() {
  for (const char* directory : {"/dev/infiniband", "/sys/class/infiniband",
                                "/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"}) {
    if (fs::is_directory(directory)) cover_with_tmpfs(directory);
  }
}

/// Adds to `directory` the daemon's entries that the kernel lacks.
void add_daemon_files(const fs::path& directory) {
  std::vector<fs::path> missing;
  std::vector<fs::path> shared;
  for (const auto& ours : fs::directory_iterator(kDaemonFiles / directory.relative_path())) {
    const fs::path target = directory / ours.path().filename();
    const fs::file_status status = fs::symlink_status(target);
    if (!fs::exists(status)) missing.push_back(ours.path());
    if (fs::is_directory(status) && fs::is_directory(ours.symlink_status())) {
      shared.push_back(target);
    }
  }
  if (!missing.empty()) make_extensible(directory);
  for (const fs::path& ours : missing) mirror_entry(ours, directory / ours.filename());
  for (const fs::path& below : shared) add_daemon_files(below);
}

}  // namespace

void enter_mount_namespace() {
  // The shim of an enclosing run would show this process files that are not there.
  set_variable(abi::kSocketVariable, "/dev/null");
  abi::checked(::unshare(CLONE_NEWNS),
               "cannot make a mount namespace (see the sysctl user.max_mnt_namespaces)");
  // Nothing may be mounted until mounts have stopped spreading to the machine's namespace.
  abi::checked(::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr),
               "cannot keep mounts private");
}

std::unique_ptr<Child> mount_device_files(const fs::path& socket, KernelDevices kernel_devices,
                                          const std::function<void(const std::string&)>& warn) {
  try {
    mount_own_sysfs();
  } catch (const abi::Error& error) {
    warn(fmt::format("{}, so /sys/class/net lists the machine's interfaces", error.what()));
  }
  if (kernel_devices == KernelDevices::kHidden) hide_kernel_devices();
  std::unique_ptr<Child> server;
  try {
    server = mount_daemon_files(socket, kDaemonFiles);
  } catch (const abi::Error& error) {
    warn(fmt::format("{}, so static and Go programs will not see the devices", error.what()));
    return nullptr;
  }
  for (const char* top : {"/sys", "/dev"}) {
    if (fs::is_directory(top)) add_daemon_files(top);
  }
  unmount(kDaemonFiles);
  return server;
}

}  // namespace urnic::cli
