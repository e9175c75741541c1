#include "cli/launch/namespaces/mount_namespace.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "abi/socket.h"
#include "cli/launch/namespaces/sysfs_server.h"
#include "cli/launch/process/environment.h"
#include "cli/output/run_log.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

/// Where the daemon's files are while they are bound into place. Any directory that is not needed
/// meanwhile would do, as no other process has this namespace yet.
constexpr const char* kDaemonFiles = "/proc/fs";

void mount_or_throw(const fs::path& source, const fs::path& target, const char* type,
                    unsigned long flags, const char* options = nullptr) {
  if (::mount(source.c_str(), target.c_str(), type, flags, options) == 0) return;
  const int code = errno;
  throw abi::system_error(fmt::format("cannot mount {} on {}", source.string(), target.string()),
                          code);
}

void bind_tree(const fs::path& source, const fs::path& target) {
  mount_or_throw(source, target, nullptr, MS_BIND | MS_REC);
}

void cover_with_tmpfs(const fs::path& directory) {
  mount_or_throw("tmpfs", directory, "tmpfs", MS_NOSUID, "mode=755");
}

void unmount(const fs::path& directory) {
  abi::checked(::umount2(directory.c_str(), MNT_DETACH), "cannot undo a mount");
}

/// In a user namespace, a new sysfs must have the restrictions of the one that is there.
unsigned long flags_of_sysfs() {
  struct statvfs mounted{};
  abi::checked(::statvfs("/sys", &mounted), "cannot examine /sys");
  unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOEXEC;
  if ((mounted.f_flag & ST_RDONLY) != 0) flags |= MS_RDONLY;
  if ((mounted.f_flag & ST_NOATIME) != 0) flags |= MS_NOATIME;
  if ((mounted.f_flag & ST_NODIRATIME) != 0) flags |= MS_NODIRATIME;
  if ((mounted.f_flag & (ST_NOATIME | ST_RELATIME)) == 0) flags |= MS_STRICTATIME;
  return flags;
}

/// A sysfs shows the network namespace that mounted it. Only the two directories that depend on
/// that are replaced, so that /sys/fs/cgroup and other mounts stay. The whole new sysfs remains
/// hidden below them, as the kernel lets a nested run mount one only while it does.
void mount_own_sysfs() {
  const unsigned long flags = flags_of_sysfs();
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

/// Makes `target`, which is in a tmpfs, the same as `source`.
void mirror_entry(const fs::path& source, const fs::path& target) {
  const fs::file_status status = fs::symlink_status(source);
  if (!fs::exists(status)) return;
  if (fs::is_symlink(status)) return fs::copy_symlink(source, target);
  if (fs::is_directory(status)) {
    fs::create_directory(target);
  } else {
    abi::checked(::mknod(target.c_str(), S_IFREG, 0), "cannot make a file to mount on");
  }
  bind_tree(source, target);
}

/// Nothing can be added to the kernel's directories, so this mounts a copy over `directory`.
void make_extensible(const fs::path& directory) {
  const abi::Fd kept(abi::checked(::open(directory.c_str(), O_PATH | O_CLOEXEC),
                                  "cannot open a directory to copy"));
  const fs::path covered = fmt::format("/proc/self/fd/{}", kept.get());
  cover_with_tmpfs(directory);
  for (const fs::directory_entry& entry : fs::directory_iterator(covered)) {
    const fs::path target = directory / entry.path().filename();
    if (target != "/dev/ptmx" || entry.is_symlink()) {
      mirror_entry(entry.path(), target);
      continue;
    }
    // The kernel looks for pts beside this node in the same mount, so the whole of that must stay.
    const fs::path whole = "/dev/.kernel";
    fs::create_directory(whole);
    bind_tree(covered, whole);
    // The recursive bind also copied the tmpfs, on top of the kernel's mount.
    unmount(whole);
    fs::create_symlink(whole / "ptmx", target);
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

std::unique_ptr<Child> enter_private_mounts(const fs::path& socket) {
  // The shim of an enclosing run would show this process files that are not there.
  set_variable(abi::kSocketVariable, "/dev/null");
  abi::checked(::unshare(CLONE_NEWNS),
               "--netns cannot make a mount namespace (see the sysctl user.max_mnt_namespaces)");
  // Nothing may be mounted until mounts have stopped spreading to the machine's namespace.
  if (::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0) {
    remark(fmt::format("--netns: {}, so /sys and /dev are the machine's",
                       abi::system_error("cannot keep mounts private").what()));
    return nullptr;
  }
  try {
    mount_own_sysfs();
  } catch (const abi::Error& error) {
    remark(
        fmt::format("--netns: {}, so /sys/class/net lists the machine's interfaces", error.what()));
  }
  std::unique_ptr<Child> server;
  try {
    server = mount_daemon_files(socket, kDaemonFiles);
  } catch (const abi::Error& error) {
    remark(fmt::format("--netns: {}, so static and Go programs will not see the devices",
                       error.what()));
    return nullptr;
  }
  for (const char* top : {"/sys", "/dev"}) {
    if (fs::is_directory(top)) add_daemon_files(top);
  }
  unmount(kDaemonFiles);
  return server;
}

}  // namespace urnic::cli
