// A FUSE file system that shows a daemon's entries for /sys and /dev. Each read asks the daemon, so
// a file is as current as one of the kernel's.
#pragma once

#include <filesystem>
#include <memory>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Mounts the entries of the daemon at `socket` on `directory`, as if that were the root. They
/// last as long as the process that this returns.
std::unique_ptr<Child> mount_daemon_files(const std::filesystem::path& socket,
                                          const std::filesystem::path& directory);

}  // namespace urnic::cli
