// Listing the directories of sysfs.h, and the kernel's directories that they appear in. The C
// library reads a directory with system calls that no hook sees, so its DIR is replaced by one of
// ours.

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>

#include "provider/daemon/guards.h"
#include "provider/libc/hook.h"
#include "provider/sysfs/sysfs.h"
#include "provider/sysfs/sysfs_paths.h"

namespace urnic::provider {
namespace {

static_assert(sizeof(dirent) == sizeof(dirent64), "one set of hooks serves both");

using Keep = int (*)(const dirent*);
using Order = int (*)(const dirent**, const dirent**);

/// urnic's entries, and the kernel's if the kernel has the directory too.
std::vector<dirent> entries_of(int fd, const std::string& directory);

struct Listing {
  /// The library's DIR starts with its descriptor, which is never negative.
  static constexpr int kMark = -0x75726e;

  static Listing* behind(void* stream) {
    return stream != nullptr && *static_cast<int*>(stream) == kMark ? static_cast<Listing*>(stream)
                                                                    : nullptr;
  }

  dirent* next() {
    if (entries.empty()) entries = entries_of(fd, path);
    return position < entries.size() ? &entries[position++] : nullptr;
  }

  void rewind() {
    entries.clear();
    position = 0;
  }

  int copy_next(dirent* copy, dirent** result) {
    const dirent* entry = next();
    *result = entry == nullptr ? nullptr : copy;
    if (entry != nullptr)
      std::memcpy(copy, entry, offsetof(dirent, d_name) + std::strlen(entry->d_name) + 1);
    return 0;
  }

  int mark = kMark;
  int fd = -1;
  std::string path;
  std::vector<dirent> entries;  ///< empty until the first is read
  size_t position = 0;
};

/// The path of an open directory that may have entries of ours, or else empty.
std::string_view shared_directory(int fd, PathBuffer& buffer) {
  const KeptErrno kept;
  struct stat status{};
  ::syscall(SYS_newfstatat, fd, "", &status, AT_EMPTY_PATH);
  // This check rules out directories on disks cheaply. A directory of ours is an empty memfd.
  if (major(status.st_dev) != 0 || status.st_blocks != 0) return {};
  const std::string_view path = path_behind(fd, buffer);
  if (place_of(path) == Place::kElsewhere) return {};
  const std::optional<SysfsEntry> entry = entry_behind(fd, status.st_mode);
  const bool is_directory =
      entry ? entry->kind == abi::FileKind::kDirectory : S_ISDIR(status.st_mode);
  return is_directory ? path : "";
}

/// Goes through the hooks for opening and listing.
void* open_listing(int at, const char* path) {
  abi::Fd directory(::openat(at, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  void* stream = directory ? ::fdopendir(directory.get()) : nullptr;
  if (stream != nullptr) directory.release();
  return stream;
}

int scan(int at, const char* path, dirent*** list, Keep keep, Order order) {
  auto* stream = static_cast<DIR*>(open_listing(at, path));
  if (stream == nullptr) return -1;
  std::vector<dirent> entries;
  while (const dirent* entry = ::readdir(stream)) {
    std::memcpy(&entries.emplace_back(), entry,
                offsetof(dirent, d_name) + std::strlen(entry->d_name) + 1);
  }
  ::closedir(stream);
  if (keep != nullptr) std::erase_if(entries, [&](const dirent& one) { return keep(&one) == 0; });
  if (order != nullptr) {
    std::ranges::stable_sort(entries, [&](const dirent& left, const dirent& right) {
      std::array<const dirent*, 2> pair{&left, &right};
      return order(&pair.front(), &pair.back()) < 0;
    });
  }
  // The caller frees each of these.
  auto** copies = static_cast<dirent**>(std::calloc(entries.size() + 1, sizeof(void*)));
  if (copies == nullptr) return -1;
  for (size_t i = 0; i < entries.size(); ++i) {
    copies[i] = static_cast<dirent*>(std::malloc(sizeof(dirent)));
    if (copies[i] == nullptr) {
      std::for_each(copies, copies + i, std::free);
      std::free(copies);
      return -1;
    }
    *copies[i] = entries[i];
  }
  *list = copies;
  return static_cast<int>(entries.size());
}

}  // namespace

URNIC_HOOK(void*, opendir, (const char* path)) {
  return place_of(AT_FDCWD, path) == Place::kElsewhere ? next_opendir()(path)
                                                       : open_listing(AT_FDCWD, path);
}

URNIC_HOOK(void*, fdopendir, (int fd)) {
  PathBuffer buffer;
  const std::string_view path = shared_directory(fd, buffer);
  return path.empty() ? next_fdopendir()(fd) : new Listing{.fd = fd, .path = std::string(path)};
}

URNIC_HOOK(int, closedir, (void* stream)) {
  const std::unique_ptr<Listing> listing(Listing::behind(stream));
  return listing ? ::close(listing->fd) : next_closedir()(stream);
}

// NOLINTBEGIN(bugprone-macro-parentheses): some arguments are types and parameter lists.

/// `answer` is the result for our `listing`.
#define URNIC_STREAM_HOOK(Result, name, parameters, arguments, answer)                 \
  URNIC_HOOK(Result, name, parameters) {                                               \
    Listing* listing = Listing::behind(stream);                                        \
    return listing != nullptr ? static_cast<Result>(answer) : next_##name() arguments; \
  }

#define URNIC_SCAN_HOOK(name, parameters, arguments, at)                                \
  URNIC_HOOK(int, name, parameters) {                                                   \
    return place_of(at, path) == Place::kElsewhere ? next_##name() arguments            \
                                                   : scan(at, path, list, keep, order); \
  }

// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
URNIC_STREAM_HOOK(dirent*, readdir, (void* stream), (stream), listing->next())
URNIC_STREAM_HOOK(dirent*, readdir64, (void* stream), (stream), listing->next())
URNIC_STREAM_HOOK(int, readdir_r, (void* stream, dirent* copy, dirent** result), (stream, copy, result), listing->copy_next(copy, result))
URNIC_STREAM_HOOK(int, readdir64_r, (void* stream, dirent* copy, dirent** result), (stream, copy, result), listing->copy_next(copy, result))
URNIC_STREAM_HOOK(int, dirfd, (void* stream), (stream), listing->fd)
URNIC_STREAM_HOOK(long, telldir, (void* stream), (stream), listing->position)
URNIC_STREAM_HOOK(void, seekdir, (void* stream, long position), (stream, position), listing->position = position)
URNIC_STREAM_HOOK(void, rewinddir, (void* stream), (stream), listing->rewind())
URNIC_SCAN_HOOK(scandir, (const char* path, dirent*** list, Keep keep, Order order), (path, list, keep, order), AT_FDCWD)
URNIC_SCAN_HOOK(scandir64, (const char* path, dirent*** list, Keep keep, Order order), (path, list, keep, order), AT_FDCWD)
URNIC_SCAN_HOOK(scandirat, (int at, const char* path, dirent*** list, Keep keep, Order order), (at, path, list, keep, order), at)
URNIC_SCAN_HOOK(scandirat64, (int at, const char* path, dirent*** list, Keep keep, Order order), (at, path, list, keep, order), at)
// clang-format on

namespace {

std::vector<abi::ListedFile> our_files_in(const std::string& directory) {
  if (KernelView::is_active()) return {};
  if (place_of(directory) == Place::kInside) {
    const std::optional<SysfsEntry> entry = find_entry(directory.c_str());
    return abi::listed_in(entry ? entry->text : "");
  }
  std::vector<abi::ListedFile> roots;
  for (const std::string_view root : abi::kSysfsRoots) {
    const size_t slash = root.rfind('/');
    if (root.substr(0, slash) != directory) continue;
    // The entries of a sysfs class are links.
    const bool is_link = directory.starts_with("/sys/class/");
    roots.push_back({is_link ? abi::FileKind::kLink : abi::FileKind::kDirectory,
                     std::string(root.substr(slash + 1))});
  }
  if (!roots.empty() && !daemon_is_there()) roots.clear();
  return roots;
}

/// Reads the kernel's entries of an open directory through `fd` itself, so that it needs no other
/// descriptor. If `fd` is one of our memfds, the kernel may still have a directory of that path.
template <typename Visit>
void visit_kernel_entries(int fd, const std::string& directory, const Visit& visit) {
  std::vector<uint64_t> batch(4096);
  const auto read_batch = [&] {
    return ::getdents64(fd, batch.data(), batch.size() * sizeof(uint64_t));
  };
  ::lseek(fd, 0, SEEK_SET);
  ssize_t size = read_batch();
  abi::Fd by_path;
  if (size < 0) {
    fd = static_cast<int>(
        ::syscall(SYS_openat, AT_FDCWD, directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    by_path = abi::Fd(fd);
    size = read_batch();
  }
  for (; size > 0; size = read_batch()) {
    for (ssize_t offset = 0; offset < size;) {
      const auto& entry = *reinterpret_cast<const dirent*>(&batch[offset / sizeof(uint64_t)]);
      visit(entry);
      offset += entry.d_reclen;
    }
  }
}

std::vector<dirent> entries_of(int fd, const std::string& directory) {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  std::vector<abi::ListedFile> ours = our_files_in(directory);
  // Real files of ours are hidden, since they may be those of an enclosing run.
  const bool hides_real_files = !ours.empty() || KernelView::is_active();
  std::map<std::string, dirent> by_name;
  visit_kernel_entries(fd, directory, [&](const dirent& entry) {
    const std::string path = directory + '/' + entry.d_name;
    if (hides_real_files && place_of(path) == Place::kInside && !kernel_has(path.c_str())) return;
    // Under `urnic run --netns` a device is mounted on a plain file, whose type the kernel gives.
    const bool may_be_covered = entry.d_type == DT_REG && directory.starts_with("/dev");
    by_name[entry.d_name] = {.d_ino = entry.d_ino,
                             .d_type = may_be_covered ? uint8_t{DT_UNKNOWN} : entry.d_type};
  });
  for (const char* name : {".", ".."}) {
    if (!by_name.contains(name)) ours.push_back({abi::FileKind::kDirectory, name});
  }
  for (const abi::ListedFile& file : ours) {
    const struct stat status = SysfsEntry{directory + '/' + file.name, file.kind}.status();
    by_name[file.name] = {.d_ino = status.st_ino,
                          .d_type = static_cast<unsigned char>(IFTODT(status.st_mode))};
  }
  std::vector<dirent> entries;
  for (const auto& [name, found] : by_name) {
    dirent& entry = entries.emplace_back(found);
    entry.d_off = std::ssize(entries);
    entry.d_reclen = sizeof(entry);
    name.copy(entry.d_name, sizeof(entry.d_name) - 1);
  }
  return entries;
}

}  // namespace
}  // namespace urnic::provider
