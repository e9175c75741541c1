#include "provider/bare/shared_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <charconv>

#include "provider/bare/bare_call.h"
#include "provider/bare/proc_files.h"

namespace urnic::provider {
namespace {

bool is_file_of(const Area& area, long directory, const char* path) {
  struct statx status{};
  return bare_call(SYS_statx, directory, path, AT_EMPTY_PATH | AT_STATX_DONT_SYNC,
                   STATX_INO | STATX_TYPE, &status) == 0 &&
         S_ISREG(status.stx_mode) && status.stx_ino == area.inode &&
         status.stx_dev_major == area.device_major && status.stx_dev_minor == area.device_minor;
}

bool allows(long fd, bool writable) {
  const long flags = bare_call(SYS_fcntl, fd, F_GETFL);
  return flags >= 0 && (flags & O_PATH) == 0 &&
         ((flags & O_ACCMODE) == O_RDWR || (!writable && (flags & O_ACCMODE) == O_RDONLY));
}

/// Only files in memory have seals, and asking for them never blocks.
bool is_descriptor_of(const Area& area, long fd) {
  return bare_call(SYS_fcntl, fd, F_GET_SEALS) >= 0 && is_file_of(area, fd, "");
}

struct OpenDescriptors {
  int usable = -1;
  bool may_have_any = true;
};

OpenDescriptors find_open_descriptors(const Area& area, bool writable) {
  // A program often registers many parts of one file.
  static constinit int last_found = -1;
  if (is_descriptor_of(area, last_found) && allows(last_found, writable)) return {last_found};

  OpenDescriptors found{.may_have_any = false};
  const bool is_listed = ProcFile("/proc/thread-self/fd").all_entries([&](std::string_view name) {
    const auto fd = static_cast<int>(take_proc_number(name).value_or(-1));
    if (!is_descriptor_of(area, fd)) return true;
    found.may_have_any = true;
    if (allows(fd, writable)) found.usable = last_found = fd;
    return found.usable < 0;
  });
  found.may_have_any |= !is_listed;
  return found;
}

long open_file_of(const Area& area, const char* path, bool writable) {
  struct statfs filesystem{};
  if (!is_file_of(area, AT_FDCWD, path) || bare_call(SYS_statfs, path, &filesystem) != 0 ||
      (filesystem.f_type != TMPFS_MAGIC && filesystem.f_type != HUGETLBFS_MAGIC)) {
    return -1;
  }
  const long fd = bare_call(SYS_openat, AT_FDCWD, path,
                            (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0 || is_file_of(area, fd, "")) return fd;
  bare_call(SYS_close, fd);
  return -1;
}

/// Opens the file by its name, or else through /proc/self/map_files, which needs privilege.
long open_mapped_file(const Area& part, bool writable) {
  AreaReader areas(part.range);
  const Area* area = areas.next();
  if (area == nullptr) return -1;
  if (area->name.starts_with('/')) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a zero follows the name.
    if (const long fd = open_file_of(part, area->name.data(), writable); fd >= 0) return fd;
  }
  std::array<char, 64> path{};
  char* next = path.data() + std::string_view("/proc/self/map_files/").copy(path.data(), 32);
  next = std::to_chars(next, next + 16, area->range.start, 16).ptr;
  *next++ = '-';
  std::to_chars(next, next + 16, area->range.end, 16);
  return open_file_of(part, path.data(), writable);
}

}  // namespace

SharedFile::SharedFile(const Area& area, bool writable) {
  const OpenDescriptors open = find_open_descriptors(area, writable);
  fd_ = open.usable;
  // Closing any descriptor of a file drops the record locks that the process has on it.
  if (open.may_have_any) return;
  fd_ = static_cast<int>(open_mapped_file(area, writable));
  is_own_ = fd_ >= 0;
}

SharedFile::~SharedFile() {
  if (is_own_) bare_call(SYS_close, fd_);
}

}  // namespace urnic::provider
