#include "cli/launch/namespaces/mounts.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "abi/fd.h"

namespace urnic::cli {

namespace fs = std::filesystem;

void mount_or_throw(const fs::path& source, const fs::path& target, const char* type,
                    unsigned long flags, const char* options) {
  if (::mount(source.c_str(), target.c_str(), type, flags, options) == 0) return;
  const int code = errno;
  throw abi::system_error(fmt::format("cannot mount {} on {}", source.string(), target.string()),
                          code);
}

void bind_tree(const fs::path& source, const fs::path& target) {
  mount_or_throw(source, target, nullptr, MS_BIND | MS_REC);
}

void cover_with_tmpfs(const fs::path& directory, mode_t mode) {
  mount_or_throw("tmpfs", directory, "tmpfs", MS_NOSUID, fmt::format("mode={:o}", mode).c_str());
}

void unmount(const fs::path& directory) {
  abi::checked(::umount2(directory.c_str(), MNT_DETACH), "cannot undo a mount");
}

unsigned long restrictions_of(const fs::path& directory) {
  struct statvfs mounted{};
  abi::checked(::statvfs(directory.c_str(), &mounted), "cannot examine a mount");
  unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOEXEC;
  if ((mounted.f_flag & ST_RDONLY) != 0) flags |= MS_RDONLY;
  if ((mounted.f_flag & ST_NOATIME) != 0) flags |= MS_NOATIME;
  if ((mounted.f_flag & ST_NODIRATIME) != 0) flags |= MS_NODIRATIME;
  if ((mounted.f_flag & (ST_NOATIME | ST_RELATIME)) == 0) flags |= MS_STRICTATIME;
  return flags;
}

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

}  // namespace urnic::cli
