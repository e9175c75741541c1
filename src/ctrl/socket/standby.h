// Serves a standby connection, through which a program that can no longer see the socket's file
// makes further connections. abi/process_commands.h has the protocol.
#pragma once

#include <functional>

#include "abi/fd.h"

namespace urnic::ctrl {

/// Calls `serve` on a thread of its own for each socket that arrives, if the process that sent the
/// socket also made it. Once `standby` ends, this ends those connections and returns.
void serve_standby(const abi::Fd& standby, const std::function<void(const abi::Fd&)>& serve);

}  // namespace urnic::ctrl
