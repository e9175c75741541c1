// Reaching the daemon from a process that can no longer see its socket, as after chroot.
#pragma once

#include <string>

#include "abi/fd.h"

namespace urnic::provider {

/// Makes the process's standby connection, unless it has one. Forked children share it. This waits
/// for nothing and does not allocate.
void keep_standby_connection();

/// Connects to the socket, or else through the standby connection. Throws abi::Error.
abi::Fd reach_daemon(const std::string& socket_path);

}  // namespace urnic::provider
