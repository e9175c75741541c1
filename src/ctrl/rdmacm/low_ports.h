// Who may bind an rdma_cm id to a port below 1024.
#pragma once

#include <sys/socket.h>

#include <cstdint>

namespace urnic::ctrl {

/// Throws EACCES if the port is from 1 to 1023, unless the process has CAP_NET_BIND_SERVICE in the
/// daemon's user namespace. Of the processes that the daemon cannot see in /proc, only root's may.
void check_may_bind(const ucred& process, uint16_t port);

}  // namespace urnic::ctrl
