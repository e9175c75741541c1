// Serves one connection from the shim: it reads each command, finds its row, and sends the reply.
#pragma once

#include "abi/fd.h"
#include "ctrl/services.h"
#include "ctrl/socket/access.h"

namespace urnic::ctrl {

/// Returns when the connection has ended, and all that it made has been freed.
void serve_verbs(const abi::Fd& socket, const Client& client, const Services& services);

/// Answers a command without reading it.
void refuse_verbs(const abi::Fd& socket, const abi::Error& error);

}  // namespace urnic::ctrl
