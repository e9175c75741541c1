#include "provider/sysfs/sysfs.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/epoll.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>

#include "abi/socket.h"
#include "provider/daemon/arena.h"
#include "provider/daemon/guards.h"
#include "provider/libc/hook.h"
#include "provider/sysfs/sysfs_paths.h"

namespace urnic::provider {
namespace {

using abi::FileKind;

/// The sticky bit, which means nothing on a file, marks our memfds so that other files are ruled
/// out cheaply.
mode_t memfd_mode_of(FileKind kind) {
  return S_IFREG | S_ISVTX | (abi::mode_of(kind) & ACCESSPERMS);
}

SysfsEntry left_to_kernel(std::string_view path) { return {std::string(path), FileKind::kMissing}; }

/// `path` is absolute, and passes through a root.
SysfsEntry follow(std::string_view path, uint32_t options) {
  const KeptErrno kept;
  // The kernel finds nothing at an empty path.
  if (KernelView::is_active()) {
    struct statfs system{};
    const bool is_real_file_of_ours =
        ::statfs(std::string(path).c_str(), &system) == 0 && system.f_type == FUSE_SUPER_MAGIC;
    return left_to_kernel(is_real_file_of_ours ? "" : path);
  }
  try {
    // A lasting connection would hold a descriptor that a shell, say, believes to be free.
    Connection connection(abi::socket_path_from_environment());
    SysfsEntry entry = SysfsEntry::ask(connection, path, options);
    return place_of(entry.path) == Place::kInside ? entry : left_to_kernel(entry.path);
  } catch (const std::exception&) {
    // Without a daemon there are no devices, which is what the kernel will say.
    return left_to_kernel(path);
  }
}

/// Out of line, so that other paths do not pay for its stack.
[[gnu::noinline]] std::optional<SysfsEntry> follow_if_inside(int at, const char* path,
                                                             uint32_t options) {
  PathBuffer buffer;
  const std::string_view whole = absolute_path(at, path, buffer);
  if (place_of(whole) != Place::kInside) return std::nullopt;
  return follow(whole, options);
}

/// False, with errno set, if the memfd cannot be given the text.
bool fill_memfd(const abi::Fd& file, std::string_view text) {
  if (is_within_file_limit(text.size())) {
    return ::pwrite(file.get(), text.data(), text.size(), 0) >= 0;
  }
  // RLIMIT_FSIZE applies to write(), but not to stores through a mapping.
  try {
    Connection connection(abi::socket_path_from_environment());
    grow_file(connection, file.get(), text.size());
    std::ranges::copy(text, abi::Mapping(file, text.size()).bytes().begin());
    return true;
  } catch (const abi::Error& error) {
    errno = error.code();
    return false;
  }
}

}  // namespace

SysfsEntry SysfsEntry::ask(Connection& connection, std::string_view path, uint32_t options) {
  abi::LookUpFile command{.options = options};
  if (path.size() >= command.path.size()) return left_to_kernel(path);
  path.copy(command.path.data(), path.size());
  const abi::LookUpFile::Reply reply = connection.call(command);
  return {std::string(abi::text_in(reply.path)),
          reply.kind,
          {reply.text.data(), std::min<size_t>(reply.size, reply.text.size())},
          reply.node};
}

std::vector<std::string> SysfsEntry::names() const {
  std::vector<std::string> result;
  for (abi::ListedFile& file : abi::listed_in(text)) result.push_back(std::move(file.name));
  return result;
}

struct stat SysfsEntry::status() const {
  struct stat result = abi::status_of(kind, node);
  result.st_ino = std::hash<std::string>()(path);
  return result;
}

int SysfsEntry::access(int mode) const {
  return (mode & ~abi::mode_of(kind) & S_IRWXO) == 0 ? 0 : fail_with(EACCES);
}

ssize_t SysfsEntry::read_link(char* target, size_t size) const {
  if (kind != FileKind::kLink || size == 0) return fail_with(EINVAL);
  return static_cast<ssize_t>(text.copy(target, size));
}

int SysfsEntry::open(int flags) const {
  const bool is_directory = kind == FileKind::kDirectory;
  const bool is_for_path = (flags & O_PATH) != 0;
  if ((flags & O_CREAT) != 0 && (flags & O_EXCL) != 0) return fail_with(EEXIST);
  if ((flags & O_DIRECTORY) != 0 && !is_directory) return fail_with(ENOTDIR);
  if (kind == FileKind::kLink && !is_for_path) return fail_with(ELOOP);
  if ((flags & O_ACCMODE) != O_RDONLY && kind != FileKind::kDevice && !is_for_path)
    return fail_with(is_directory ? EISDIR : EACCES);
  const bool closes_on_exec = (flags & O_CLOEXEC) != 0;
  // Reading this fails with EINVAL, as reading an attribute of an empty GID slot does.
  if (kind == FileKind::kUnreadable && !is_for_path)
    return ::epoll_create1(closes_on_exec ? EPOLL_CLOEXEC : 0);

  const std::string name = std::string(kEntryMemfdPrefix) + path;
  abi::Fd file(
      ::memfd_create(name.c_str(), MFD_ALLOW_SEALING | (closes_on_exec ? MFD_CLOEXEC : 0)));
  if (!file || (kind == FileKind::kFile && !fill_memfd(file, text))) return -1;
  ::fchmod(file.get(), memfd_mode_of(kind) & ALLPERMS);
  ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK);
  return file.release();
}

bool kernel_has(const char* path) {
  const KeptErrno kept;
  struct statfs system{};
  return ::statfs(path, &system) == 0 && system.f_type != FUSE_SUPER_MAGIC;
}

std::optional<SysfsEntry> look_up(int at, const char* path, uint32_t options) {
  if (!may_be_inside(at, path)) return std::nullopt;
  return follow_if_inside(at, path, options);
}

std::optional<SysfsEntry> look_up_under(int at, const char* path, uint32_t options) {
  if (at < 0 || path == nullptr) return std::nullopt;
  return follow_if_inside(at, path, options);
}

std::optional<SysfsEntry> find_entry(const char* path) {
  std::optional<SysfsEntry> entry = look_up(AT_FDCWD, path, kFollowLink | kReadContent);
  const bool is_found =
      entry && entry->kind != FileKind::kMissing && entry->kind != FileKind::kUnderFile;
  return is_found ? std::move(entry) : std::nullopt;
}

std::optional<SysfsEntry> entry_behind(int fd, mode_t mode) {
  for (const FileKind kind :
       {FileKind::kFile, FileKind::kDirectory, FileKind::kDevice, FileKind::kLink}) {
    if (mode != memfd_mode_of(kind)) continue;
    PathBuffer buffer;
    const std::string_view path = path_behind(fd, buffer);
    if (place_of(path) != Place::kInside) break;
    // Only the daemon knows a device's number and a link's target.
    if (kind == FileKind::kDevice || kind == FileKind::kLink) {
      if (SysfsEntry entry = follow(path, 0); entry.kind == kind) return entry;
    }
    return SysfsEntry{std::string(path), kind};
  }
  return std::nullopt;
}

}  // namespace urnic::provider
