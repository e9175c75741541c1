// The mounts of `urnic run --netns`, and of each host of a cluster. Static programs and Go's
// runtime make system calls that the shim does not see, so only real files show them the devices.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Moves this process, which must have one thread and CAP_SYS_ADMIN, into a new mount namespace,
/// whose mounts do not spread to the machine's. Throws abi::Error.
void enter_mount_namespace();

/// Whether the machine's own RDMA devices stay in /sys/class and /dev. The kernel shows them in
/// every network namespace.
enum class KernelDevices : uint8_t { kShown, kHidden };

/// For a process that has just done so. It makes /sys show the interfaces of the process's network
/// namespace, and gives /sys and /dev the entries of the daemon at `socket`. If
/// the machine does not allow one of these, it calls `warn`.
///
/// Returns the process that serves the entries, if there is one.
std::unique_ptr<Child> mount_device_files(const std::filesystem::path& socket,
                                          KernelDevices kernel_devices,
                                          const std::function<void(const std::string&)>& warn);

}  // namespace urnic::cli
