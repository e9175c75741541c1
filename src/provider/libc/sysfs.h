// The devices' entries under /sys/class and /dev/infiniband. The daemon describes one each time it
// is asked, over the socket, so nothing is on disk and a container needs no other mount.
//
// An open entry is a sealed memfd that is named after its path. The shim keeps no record of it, so
// it works through dup(), fork() and exec().
#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>
#include <vector>

#include "abi/management_commands.h"
#include "provider/daemon/connection.h"

namespace urnic::provider {

struct SysfsEntry {
  std::string path;  ///< absolute, with no ".", ".." or spare slash
  abi::FileKind kind;
  std::string text;

  /// Throws abi::Error. `path` must be as above.
  static SysfsEntry ask(Connection& connection, std::string path);

  /// A directory's names, in order.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] struct stat status() const;
  // These answer as the system calls do.
  [[nodiscard]] int open(int flags) const;
  [[nodiscard]] int access(int mode) const;
};

// Every program's every call comes through these, so they are quick to say no, and keep errno.

/// Nothing if the path is the kernel's to answer for.
std::optional<SysfsEntry> find_entry(const char* path);
/// The path and kind of the entry that `fd` was opened from. `mode` is what the kernel says of it.
std::optional<SysfsEntry> entry_behind(int fd, mode_t mode);
/// The path of the directory that `fd` was opened from, if it is one of ours.
std::optional<std::string> directory_behind(int fd);

/// Whether the kernel has the path. Unlike access(), it does not lead back to a hook.
bool kernel_has(const char* path);

}  // namespace urnic::provider
