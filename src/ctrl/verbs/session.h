// Serves one connection from the shim, on that connection's own thread.
#pragma once

#include "ctrl/services.h"
#include "ctrl/socket/access.h"

namespace urnic::ctrl {

/// Returns when the connection ends, having freed all that the program made through it.
void serve_verbs(const abi::Fd& socket, const Client& client, const Services& services);

/// Sends the reply of a command that failed.
void refuse_verbs(const abi::Fd& socket, const abi::Error& error);

}  // namespace urnic::ctrl
