// Serves one connection that speaks the JSON protocol of docs/reference/control-protocol.md.
#pragma once

#include "ctrl/adapter.h"
#include "ctrl/socket/access.h"
#include "dataplane/control/control_thread.h"

namespace urnic::ctrl {

/// Returns when the connection ends.
void serve_json(const abi::Fd& socket, const Client& client, const Adapters& adapters,
                dataplane::ControlThread& control);

/// Sends the reply of a request that failed.
void refuse_json(const abi::Fd& socket, const abi::Error& error);

}  // namespace urnic::ctrl
