// A NETLINK_RDMA socket that shows the daemon's devices after the kernel's, if it has any.
#pragma once

#include <optional>

namespace urnic::provider {

/// The descriptor, or -1 with errno set. Nothing if there is no daemon, or the caller is to see
/// only the kernel's devices. `type` is as for socket().
std::optional<int> open_netlink_socket(int type);

}  // namespace urnic::provider
