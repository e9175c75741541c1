// A PID namespace, in which no process can outlive a run. When the namespace's first process ends,
// the kernel kills all others there, however they have detached themselves.
#pragma once

#include <filesystem>
#include <functional>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Runs `body` in a child that has a new PID namespace, and a new mount namespace for its /proc.
/// Forwards signals to the child, and returns what `body` does once the namespace is empty. The
/// namespace also ends if this process is killed, and then removes `directory` in its place.
///
/// This process must have one thread and CAP_SYS_ADMIN, and can start no other child afterwards.
int run_in_pid_namespace(const SignalQueue& signals, const std::filesystem::path& directory,
                         const std::function<int()>& body);

// These are for the `body` of that function.

/// Keeps the signals for the outer process's group from coming twice, since that forwards them.
void leave_outer_process_group();

/// Kills the namespace's other processes, but for `spared`.
void kill_rest_of_namespace(pid_t spared);

}  // namespace urnic::cli
