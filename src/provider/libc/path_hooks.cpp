// The C library's calls by which programs reach the kernel's RDMA files. Anything that is not ours
// goes straight on.

#include <fcntl.h>
#include <sys/sysmacros.h>

#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "provider/files/kernel_files.h"
#include "provider/libc/hook.h"
#include "provider/sysfs/sysfs.h"
#include "provider/sysfs/working_directory.h"
#include "provider/verbs/dispatch/api.h"

namespace urnic::provider {
namespace {

/// Answers with `ours(entry)` or `theirs(at, path)`. `options` are those of look_up().
template <typename Ours, typename Theirs>
auto by_path(int at, const char* path, uint32_t options, const Ours& ours, const Theirs& theirs) {
  using Result = decltype(theirs(at, path));
  const Result failure = [] {
    if constexpr (std::is_pointer_v<Result>) {
      return nullptr;
    } else {
      return -1;
    }
  }();
  std::optional<SysfsEntry> entry = look_up(at, path, options);
  if (!entry) {
    const Result result = theirs(at, path);
    if (result != failure || errno != ENOTDIR) return result;
    entry = look_up_under(at, path, options);
    if (!entry) return result;
  }
  if (entry->kind == abi::FileKind::kMissing) return theirs(AT_FDCWD, entry->path.c_str());
  if (entry->kind != abi::FileKind::kUnderFile) return static_cast<Result>(ours(*entry));
  errno = ENOTDIR;
  return failure;
}

/// Turns the flags of the *at() calls into the options of look_up().
uint32_t following(int flags) { return (flags & AT_SYMLINK_NOFOLLOW) != 0 ? 0 : kFollowLink; }

template <typename Theirs>
int open_any(int at, const char* path, int flags, const Theirs& theirs) {
  if (const std::optional<int> device = open_device(path, flags)) return *device;
  const auto ours = [&](const SysfsEntry& entry) {
    const std::optional<int> device = open_device(entry.path.c_str(), flags);
    return device ? *device : entry.open(flags);
  };
  return by_path(at, path, kReadContent | ((flags & O_NOFOLLOW) != 0 ? 0 : kFollowLink), ours,
                 theirs);
}

mode_t mode_in(int flags, va_list arguments) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
}

FILE* open_stream(const SysfsEntry& entry, const char* mode) {
  const bool writes = *mode != 'r' || std::strchr(mode, '+') != nullptr;
  abi::Fd file(entry.open((writes ? O_RDWR : O_RDONLY) |
                          (std::strchr(mode, 'e') != nullptr ? O_CLOEXEC : 0)));
  FILE* stream = file ? ::fdopen(file.get(), mode) : nullptr;
  if (stream != nullptr) file.release();
  return stream;
}

int describe(const SysfsEntry& entry, struct stat* status) {
  *status = entry.status();
  return 0;
}

int describe(const SysfsEntry& entry, struct statx* status) {
  const struct stat plain = entry.status();
  *status = {.stx_mask = STATX_BASIC_STATS,
             .stx_blksize = static_cast<uint32_t>(plain.st_blksize),
             .stx_nlink = static_cast<uint32_t>(plain.st_nlink),
             .stx_mode = static_cast<uint16_t>(plain.st_mode),
             .stx_ino = plain.st_ino,
             .stx_size = static_cast<uint64_t>(plain.st_size),
             .stx_blocks = static_cast<uint64_t>(plain.st_blocks),
             .stx_rdev_major = major(plain.st_rdev),
             .stx_rdev_minor = minor(plain.st_rdev)};
  return 0;
}

mode_t mode_field(const struct stat& status) { return status.st_mode; }
mode_t mode_field(const struct statx& status) { return status.stx_mode; }

void correct(const EmulatedFile& file, struct stat& status) { file.correct(status); }

void correct(const EmulatedFile& file, struct statx& status) {
  struct stat plain{};
  plain.st_mode = status.stx_mode;
  file.correct(plain);
  status.stx_mode = plain.st_mode;
  status.stx_rdev_major = major(plain.st_rdev);
  status.stx_rdev_minor = minor(plain.st_rdev);
}

/// Corrects what the kernel said of a descriptor.
template <typename Status>
int as_opened(int fd, int result, Status* status) {
  if (result != 0) return result;
  if (const std::shared_ptr<EmulatedFile> file = find_file(fd)) {
    correct(*file, *status);
    return 0;
  }
  const std::optional<SysfsEntry> entry = entry_behind(fd, mode_field(*status));
  return entry ? describe(*entry, status) : 0;
}

template <typename Status, typename Theirs>
int stat_any(int at, const char* path, uint32_t options, Status* status, const Theirs& theirs) {
  const int result = by_path(
      at, path, options, [&](const SysfsEntry& entry) { return describe(entry, status); }, theirs);
  const bool is_of_descriptor = result == 0 && at >= 0 && (path == nullptr || *path == '\0');
  return is_of_descriptor ? as_opened(at, result, status) : result;
}

int change_directory(const SysfsEntry& entry) {
  return entry.kind == abi::FileKind::kDirectory ? enter_directory(entry.path) : fail_with(ENOTDIR);
}

char* copy_path(const SysfsEntry& entry, char* resolved) {
  static_assert(sizeof(abi::LookUpFile::path) <= PATH_MAX);
  if (resolved == nullptr) return ::strdup(entry.path.c_str());
  return static_cast<char*>(std::memcpy(resolved, entry.path.c_str(), entry.path.size() + 1));
}

/// The starting directory for the calls that take none.
constexpr int at = AT_FDCWD;  // NOLINT(readability-identifier-naming): it stands for a parameter.

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): some arguments are types and parameter lists.

#define URNIC_THEIRS(name, arguments) \
  [&]([[maybe_unused]] int at, const char* path) { return next_##name() arguments; }

/// `answer` is the result for our `entry`.
#define URNIC_PATH_HOOK(Result, name, parameters, arguments, options, answer)           \
  URNIC_HOOK(Result, name, parameters) {                                                \
    const auto ours = [&]([[maybe_unused]] const SysfsEntry& entry) { return answer; }; \
    return by_path(at, path, options, ours, URNIC_THEIRS(name, arguments));             \
  }

#define URNIC_STAT_HOOK(name, parameters, arguments, options)                  \
  URNIC_HOOK(int, name, parameters) {                                          \
    return stat_any(at, path, options, status, URNIC_THEIRS(name, arguments)); \
  }

#define URNIC_FSTAT_HOOK(name, parameters, arguments) \
  URNIC_HOOK(int, name, parameters) { return as_opened(fd, next_##name() arguments, status); }

#define URNIC_OPEN_HOOK(name, parameters, arguments)                 \
  URNIC_HOOK(int, name, parameters) {                                \
    va_list rest;                                                    \
    va_start(rest, flags);                                           \
    const mode_t mode = mode_in(flags, rest);                        \
    va_end(rest);                                                    \
    return open_any(at, path, flags, URNIC_THEIRS(name, arguments)); \
  }

/// What fortified programs call when they give no mode.
#define URNIC_FORTIFIED_OPEN_HOOK(name, parameters, arguments)       \
  URNIC_HOOK(int, name, parameters) {                                \
    return open_any(at, path, flags, URNIC_THEIRS(name, arguments)); \
  }

// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
URNIC_OPEN_HOOK(open, (const char* path, int flags, ...), (path, flags, mode))
URNIC_OPEN_HOOK(open64, (const char* path, int flags, ...), (path, flags, mode))
URNIC_OPEN_HOOK(openat, (int at, const char* path, int flags, ...), (at, path, flags, mode))
URNIC_OPEN_HOOK(openat64, (int at, const char* path, int flags, ...), (at, path, flags, mode))
URNIC_FORTIFIED_OPEN_HOOK(__open_2, (const char* path, int flags), (path, flags))
URNIC_FORTIFIED_OPEN_HOOK(__open64_2, (const char* path, int flags), (path, flags))
URNIC_FORTIFIED_OPEN_HOOK(__openat_2, (int at, const char* path, int flags), (at, path, flags))
URNIC_FORTIFIED_OPEN_HOOK(__openat64_2, (int at, const char* path, int flags), (at, path, flags))

URNIC_STAT_HOOK(stat, (const char* path, struct stat* status), (path, status), kFollowLink)
URNIC_STAT_HOOK(stat64, (const char* path, struct stat* status), (path, status), kFollowLink)
URNIC_STAT_HOOK(lstat, (const char* path, struct stat* status), (path, status), 0)
URNIC_STAT_HOOK(lstat64, (const char* path, struct stat* status), (path, status), 0)
URNIC_STAT_HOOK(fstatat, (int at, const char* path, struct stat* status, int flags), (at, path, status, flags), following(flags))
URNIC_STAT_HOOK(fstatat64, (int at, const char* path, struct stat* status, int flags), (at, path, status, flags), following(flags))
URNIC_STAT_HOOK(statx, (int at, const char* path, int flags, unsigned mask, struct statx* status), (at, path, flags, mask, status), following(flags))
URNIC_FSTAT_HOOK(fstat, (int fd, struct stat* status), (fd, status))
URNIC_FSTAT_HOOK(fstat64, (int fd, struct stat* status), (fd, status))
// Programs built for glibc before 2.33, and ThreadSanitizer, call these in place of stat() and its
// relatives.
URNIC_STAT_HOOK(__xstat, (int version, const char* path, struct stat* status), (version, path, status), kFollowLink)
URNIC_STAT_HOOK(__xstat64, (int version, const char* path, struct stat* status), (version, path, status), kFollowLink)
URNIC_STAT_HOOK(__lxstat, (int version, const char* path, struct stat* status), (version, path, status), 0)
URNIC_STAT_HOOK(__lxstat64, (int version, const char* path, struct stat* status), (version, path, status), 0)
URNIC_STAT_HOOK(__fxstatat, (int version, int at, const char* path, struct stat* status, int flags), (version, at, path, status, flags), following(flags))
URNIC_STAT_HOOK(__fxstatat64, (int version, int at, const char* path, struct stat* status, int flags), (version, at, path, status, flags), following(flags))
URNIC_FSTAT_HOOK(__fxstat, (int version, int fd, struct stat* status), (version, fd, status))
URNIC_FSTAT_HOOK(__fxstat64, (int version, int fd, struct stat* status), (version, fd, status))

URNIC_PATH_HOOK(int, access, (const char* path, int mode), (path, mode), kFollowLink, entry.access(mode))
URNIC_PATH_HOOK(int, eaccess, (const char* path, int mode), (path, mode), kFollowLink, entry.access(mode))
URNIC_PATH_HOOK(int, euidaccess, (const char* path, int mode), (path, mode), kFollowLink, entry.access(mode))
URNIC_PATH_HOOK(int, faccessat, (int at, const char* path, int mode, int flags), (at, path, mode, flags), following(flags), entry.access(mode))
URNIC_PATH_HOOK(int, chdir, (const char* path), (path), kFollowLink, change_directory(entry))

URNIC_PATH_HOOK(ssize_t, readlink, (const char* path, char* target, size_t size), (path, target, size), 0, entry.read_link(target, size))
URNIC_PATH_HOOK(ssize_t, readlinkat, (int at, const char* path, char* target, size_t size), (at, path, target, size), 0, entry.read_link(target, size))
URNIC_PATH_HOOK(ssize_t, __readlink_chk, (const char* path, char* target, size_t size, size_t room), (path, target, size, room), 0, entry.read_link(target, std::min(size, room)))
URNIC_PATH_HOOK(ssize_t, __readlinkat_chk, (int at, const char* path, char* target, size_t size, size_t room), (at, path, target, size, room), 0, entry.read_link(target, std::min(size, room)))

// No entry has extended attributes.
URNIC_PATH_HOOK(ssize_t, getxattr, (const char* path, const char* name, void* value, size_t size), (path, name, value, size), kFollowLink, fail_with(ENODATA))
URNIC_PATH_HOOK(ssize_t, lgetxattr, (const char* path, const char* name, void* value, size_t size), (path, name, value, size), 0, fail_with(ENODATA))
URNIC_PATH_HOOK(ssize_t, listxattr, (const char* path, char* names, size_t size), (path, names, size), kFollowLink, 0)
URNIC_PATH_HOOK(ssize_t, llistxattr, (const char* path, char* names, size_t size), (path, names, size), 0, 0)

URNIC_PATH_HOOK(FILE*, fopen, (const char* path, const char* mode), (path, mode), kFollowLink | kReadContent, open_stream(entry, mode))
URNIC_PATH_HOOK(FILE*, fopen64, (const char* path, const char* mode), (path, mode), kFollowLink | kReadContent, open_stream(entry, mode))
URNIC_PATH_HOOK(char*, canonicalize_file_name, (const char* path), (path), kFollowLink, copy_path(entry, nullptr))
// clang-format on

URNIC_HOOK(char*, realpath, (const char* path, char* resolved)) {
  // dlsym may find the oldest realpath, which cannot allocate.
  if (resolved == nullptr) return hook_canonicalize_file_name(path);
  const auto ours = [&](const SysfsEntry& entry) { return copy_path(entry, resolved); };
  return by_path(at, path, kFollowLink, ours, URNIC_THEIRS(realpath, (path, resolved)));
}

URNIC_HOOK(char*, __realpath_chk, (const char* path, char* resolved, size_t room)) {
  return room >= PATH_MAX ? hook_realpath(path, resolved)
                          : next___realpath_chk()(path, resolved, room);
}

}  // namespace urnic::provider
