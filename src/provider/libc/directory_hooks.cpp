// Listing the directories of sysfs.h. The C library reads a directory with system calls that no
// hook sees, so its DIR is replaced by one of ours.

#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <set>

#include "provider/daemon/guards.h"
#include "provider/libc/hook.h"
#include "provider/libc/sysfs.h"

namespace urnic::provider {
namespace {

static_assert(sizeof(dirent) == sizeof(dirent64), "one set of hooks serves both");

using Keep = int (*)(const dirent*);
using Order = int (*)(const dirent**, const dirent**);

std::vector<dirent> entries_of(const SysfsEntry& directory);

struct Listing {
  /// The library's DIR starts with its descriptor, which is never negative.
  static constexpr int kMark = -0x75726e;

  static Listing* behind(void* stream) {
    return stream != nullptr && *static_cast<int*>(stream) == kMark ? static_cast<Listing*>(stream)
                                                                    : nullptr;
  }

  dirent* next() { return position < entries.size() ? &entries[position++] : nullptr; }

  int copy_next(dirent* copy, dirent** result) {
    const dirent* entry = next();
    *result = entry == nullptr ? nullptr : copy;
    if (entry != nullptr)
      std::memcpy(copy, entry, offsetof(dirent, d_name) + std::strlen(entry->d_name) + 1);
    return 0;
  }

  int mark = kMark;
  int fd = -1;
  std::vector<dirent> entries;
  size_t position = 0;
};

int scan(const SysfsEntry& directory, dirent*** list, Keep keep, Order order) {
  if (directory.kind != abi::FileKind::kDirectory) return fail_with(ENOTDIR);
  std::vector<dirent> entries = entries_of(directory);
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
  const std::optional<SysfsEntry> entry = find_entry(path);
  if (!entry) return next_opendir()(path);
  const int fd = entry->open(O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return fd < 0 ? nullptr : new Listing{.fd = fd, .entries = entries_of(*entry)};
}

URNIC_HOOK(void*, fdopendir, (int fd)) {
  void* stream = next_fdopendir()(fd);
  if (stream != nullptr || errno != ENOTDIR) return stream;
  const std::optional<std::string> path = directory_behind(fd);
  const std::optional<SysfsEntry> entry = path ? find_entry(path->c_str()) : std::nullopt;
  return entry ? new Listing{.fd = fd, .entries = entries_of(*entry)} : nullptr;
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

#define URNIC_SCAN_HOOK(name)                                                                \
  URNIC_HOOK(int, name, (const char* path, dirent*** list, Keep keep, Order order)) {        \
    const std::optional<SysfsEntry> entry = find_entry(path);                                \
    return entry ? scan(*entry, list, keep, order) : next_##name()(path, list, keep, order); \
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
URNIC_STREAM_HOOK(void, rewinddir, (void* stream), (stream), listing->position = 0)
URNIC_SCAN_HOOK(scandir)
URNIC_SCAN_HOOK(scandir64)
// clang-format on

namespace {

/// Ours, and the kernel's if it has the directory too.
std::vector<dirent> entries_of(const SysfsEntry& directory) {
  const KeptErrno kept;
  std::set<std::string> names{".", ".."};
  for (std::string& name : directory.names()) names.insert(std::move(name));
  if (void* kernel = next_opendir()(directory.path.c_str())) {
    while (const dirent* entry = next_readdir()(kernel)) names.insert(entry->d_name);
    next_closedir()(kernel);
  }
  std::vector<dirent> entries;
  for (const std::string& name : names) {
    dirent& entry = entries.emplace_back();
    entry.d_ino = SysfsEntry{directory.path + '/' + name}.status().st_ino;
    entry.d_off = std::ssize(entries);
    entry.d_reclen = sizeof(entry);
    entry.d_type = DT_UNKNOWN;
    name.copy(entry.d_name, sizeof(entry.d_name) - 1);
  }
  return entries;
}

}  // namespace
}  // namespace urnic::provider
