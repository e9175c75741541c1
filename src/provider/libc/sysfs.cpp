#include "provider/libc/sysfs.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <cstring>

#include "abi/socket.h"
#include "provider/daemon/guards.h"
#include "provider/libc/hook.h"

namespace urnic::provider {
namespace {

using abi::FileKind;

/// Not /sys/class/infiniband_verbs, where the stock library would look for a driver of ours.
constexpr std::array<std::string_view, 3> kRoots{"/sys/class/infiniband",
                                                 "/sys/class/infiniband_mad", "/dev/infiniband"};
constexpr std::string_view kMemfdPrefix = "urnic:";

bool is_under_a_root(const char* path) {
  return path != nullptr && std::ranges::any_of(kRoots, [&](std::string_view root) {
           return std::strncmp(path, root.data(), root.size()) == 0 &&
                  (path[root.size()] == '\0' || path[root.size()] == '/');
         });
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    if (end != start) parts.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

/// No entry is a symbolic link, so the text alone decides.
std::string normal_form(std::string_view path) {
  std::string result;
  for (const std::string& part : split(path, '/')) {
    if (part == "..") {
      result.resize(std::min(result.rfind('/'), result.size()));
    } else if (part != ".") {
      result += '/' + part;
    }
  }
  return result;
}

mode_t mode_of(FileKind kind) {
  if (kind == FileKind::kDirectory) return S_IFDIR | 0555;
  return kind == FileKind::kDevice ? S_IFCHR | 0666 : S_IFREG | 0444;
}

/// The sticky bit, which means nothing on a file, spares other files a closer look.
mode_t memfd_mode_of(FileKind kind) { return S_IFREG | S_ISVTX | (mode_of(kind) & ACCESSPERMS); }

}  // namespace

SysfsEntry SysfsEntry::ask(Connection& connection, std::string path) {
  abi::LookUpFile command{};
  if (path.size() >= command.path.size()) return {std::move(path), FileKind::kMissing};
  path.copy(command.path.data(), path.size());
  const abi::LookUpFile::Reply reply = connection.call(command);
  return {std::move(path),
          reply.kind,
          {reply.text.data(), std::min<size_t>(reply.size, reply.text.size())}};
}

std::vector<std::string> SysfsEntry::names() const { return split(text, '\n'); }

struct stat SysfsEntry::status() const {
  constexpr unsigned kInfinibandMajor = 231;
  constexpr off_t kSysfsFileBytes = 4096;
  struct stat result {};
  result.st_ino = std::hash<std::string>()(path);
  result.st_mode = mode_of(kind);
  result.st_nlink = 1;
  result.st_blksize = kSysfsFileBytes;
  if (S_ISREG(result.st_mode)) result.st_size = kSysfsFileBytes;
  // cp would take a file without blocks for a sparse one, and pad its copy to that size.
  result.st_blocks = result.st_size / S_BLKSIZE;
  if (S_ISCHR(result.st_mode)) result.st_rdev = makedev(kInfinibandMajor, 0);
  return result;
}

int SysfsEntry::access(int mode) const {
  return (mode & ~mode_of(kind) & S_IRWXO) == 0 ? 0 : fail_with(EACCES);
}

int SysfsEntry::open(int flags) const {
  const bool is_directory = kind == FileKind::kDirectory;
  if ((flags & O_CREAT) != 0 && (flags & O_EXCL) != 0) return fail_with(EEXIST);
  if ((flags & O_DIRECTORY) != 0 && !is_directory) return fail_with(ENOTDIR);
  if ((flags & O_ACCMODE) != O_RDONLY && kind != FileKind::kDevice)
    return fail_with(is_directory ? EISDIR : EACCES);
  const bool closes_on_exec = (flags & O_CLOEXEC) != 0;
  // Reading this fails with EINVAL, as reading an attribute of an empty GID slot does.
  if (kind == FileKind::kUnreadable) return ::epoll_create1(closes_on_exec ? EPOLL_CLOEXEC : 0);

  const std::string name = std::string(kMemfdPrefix) + path;
  abi::Fd file(
      ::memfd_create(name.c_str(), MFD_ALLOW_SEALING | (closes_on_exec ? MFD_CLOEXEC : 0)));
  if (!file || (!is_directory && ::pwrite(file.get(), text.data(), text.size(), 0) < 0)) return -1;
  ::fchmod(file.get(), memfd_mode_of(kind) & ALLPERMS);
  ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK);
  return file.release();
}

bool kernel_has(const char* path) { return ::syscall(SYS_faccessat, AT_FDCWD, path, F_OK) == 0; }

std::optional<SysfsEntry> find_entry(const char* path) {
  if (!is_under_a_root(path)) return std::nullopt;
  const KeptErrno kept;
  try {
    std::string normal = normal_form(path);
    // The kernel's own devices share the roots with ours.
    if (std::ranges::count(kRoots, normal) == 0 && kernel_has(path)) return std::nullopt;
    // A lasting connection would hold a descriptor that a shell, say, believes to be free.
    Connection connection(abi::socket_path_from_environment());
    SysfsEntry entry = SysfsEntry::ask(connection, std::move(normal));
    if (entry.kind != FileKind::kMissing) return entry;
  } catch (const std::exception&) {
    // Without a daemon there are no devices, which is what the kernel will say.
  }
  return std::nullopt;
}

std::optional<SysfsEntry> entry_behind(int fd, mode_t mode) {
  for (const FileKind kind : {FileKind::kFile, FileKind::kDirectory, FileKind::kDevice}) {
    if (mode != memfd_mode_of(kind)) continue;
    const KeptErrno kept;
    const std::string link = "/proc/self/fd/" + std::to_string(fd);
    std::array<char, 512> target{};
    ::syscall(SYS_readlinkat, AT_FDCWD, link.c_str(), target.data(), target.size() - 1);
    const std::string_view name(target.data());
    const std::string before = "/memfd:" + std::string(kMemfdPrefix);
    constexpr std::string_view kAfter = " (deleted)";
    if (!name.starts_with(before) || !name.ends_with(kAfter)) break;
    return SysfsEntry{
        std::string(name.substr(before.size(), name.size() - before.size() - kAfter.size())), kind};
  }
  return std::nullopt;
}

std::optional<std::string> directory_behind(int fd) {
  const KeptErrno kept;
  struct statx status {};
  ::syscall(SYS_statx, fd, "", AT_EMPTY_PATH, STATX_TYPE | STATX_MODE, &status);
  std::optional<SysfsEntry> entry = entry_behind(fd, status.stx_mode);
  if (!entry || entry->kind != FileKind::kDirectory) return std::nullopt;
  return std::move(entry->path);
}

}  // namespace urnic::provider
