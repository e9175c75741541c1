// The devices' entries under /sys and /dev/infiniband. The daemon describes one each time it is
// asked, over the socket, so nothing is on disk and a container needs no other mount. Its answer
// comes before any real file, since those of `urnic run --netns` may be an enclosing run's.
//
// An open entry is a sealed memfd that is named after its path. The shim keeps no record of it, so
// it works through dup(), fork() and exec().
#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>
#include <vector>

#include "abi/sysfs_commands.h"
#include "provider/daemon/connection.h"

namespace urnic::provider {

inline constexpr uint32_t kFollowLink = abi::LookUpFile::kFollowLink;
inline constexpr uint32_t kReadContent = abi::LookUpFile::kRead;

/// Where a path led.
struct SysfsEntry {
  /// As in abi::LookUpFile::Reply. If the entry is missing, the kernel may have this path.
  std::string path;
  abi::FileKind kind;
  std::string text;
  abi::NodeNumber node;

  /// Throws abi::Error. `path` must be absolute.
  static SysfsEntry ask(Connection& connection, std::string_view path,
                        uint32_t options = kFollowLink | kReadContent);

  /// A directory's names.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] struct stat status() const;
  // These answer as the system calls do.
  [[nodiscard]] int open(int flags) const;
  [[nodiscard]] int access(int mode) const;
  [[nodiscard]] ssize_t read_link(char* target, size_t size) const;
};

// Every call on a path comes through these, so they reject other paths quickly, and keep errno.

/// Follows a path that starts at the kernel's directory `at`, or at the working directory. Nothing
/// if the kernel can answer for the path as it is. `options` are those of abi::LookUpFile.
std::optional<SysfsEntry> look_up(int at, const char* path, uint32_t options);
/// The same where `at` may be an open directory of ours, which to the kernel is a plain file.
std::optional<SysfsEntry> look_up_under(int at, const char* path, uint32_t options);
/// Nothing unless the path leads to one of our entries.
std::optional<SysfsEntry> find_entry(const char* path);
/// The entry that `fd` was opened from, without a file's content. `mode` is what the kernel says
/// of it.
std::optional<SysfsEntry> entry_behind(int fd, mode_t mode);

/// Whether the kernel has the path. The real files of `urnic run --netns` do not count.
bool kernel_has(const char* path);

}  // namespace urnic::provider
