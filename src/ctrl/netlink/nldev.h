// The kernel's nldev netlink interface, for the devices of one socket. iproute2's `rdma` lists
// devices, links, counters and objects through it, and librdmacm finds its character device.
#pragma once

#include "abi/fd.h"
#include "abi/netlink_commands.h"
#include "ctrl/services.h"
#include "ctrl/socket/access.h"

namespace urnic::ctrl::netlink {

struct Answer {
  abi::NetlinkRequest::Answerer answerer;
  abi::Fd messages;  ///< a memfd
};

/// For a connection's thread. A request that fails is answered with a netlink error.
Answer answer_request(const abi::NetlinkRequest& command, const Client& client,
                      const Services& services);

}  // namespace urnic::ctrl::netlink
