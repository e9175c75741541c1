// Job control for a child in a new PID namespace.
//
// This process's group has no number there. So a program that lends the terminal to its own child,
// as gdb and shells do, cannot take it back, unless it runs in a group that was made inside.
#pragma once

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Whether this process is a whole job on a terminal. A script that started it, or the rest of its
/// pipeline, would lose the terminal and Ctrl-C to another group.
bool is_whole_terminal_job();

/// Makes the child's own process group act as this job, until the child ends. That group has the
/// terminal when this job is given it, and the two stop and continue together. Forwards signals.
void supervise_as_terminal_job(Child& child, const SignalQueue& signals);

/// Takes the terminal from a process group that has ended without giving it back.
void take_terminal_back();

}  // namespace urnic::cli
