// The mounts of `urnic run --netns`. Static programs and Go's runtime make system calls that the
// shim does not see, so only real files show them the devices.
#pragma once

#include <filesystem>
#include <memory>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Moves this process, which must have one thread and CAP_SYS_ADMIN, into a new mount namespace.
/// There /sys shows the interfaces of the process's network namespace, and /sys and /dev have the
/// entries of the daemon at `socket` beside the kernel's. If the machine does not allow one of
/// these, it prints a warning.
///
/// Returns the process that serves the entries, if there is one.
std::unique_ptr<Child> enter_private_mounts(const std::filesystem::path& socket);

}  // namespace urnic::cli
