// The command behind a NETLINK_RDMA socket.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

/// One request that the program has written to the socket. The reply passes a memfd that holds the
/// messages of the answer.
struct NetlinkRequest {
  static constexpr Op kOp = Op::kNetlinkRequest;

  enum class Answerer : uint32_t {
    kDaemon,
    kKernel,  ///< the request is about none of the daemon's devices, and the memfd is empty
    kBoth,    ///< the daemon's messages continue and end the kernel's dump
  };
  struct Reply {
    Answerer answerer;
  };

  uint32_t port_id;          ///< the socket's
  uint32_t kernel_has_rdma;  ///< if not, the daemon answers everything
  int32_t pid;               ///< the program's, in its own PID namespace
  alignas(4) std::array<uint8_t, 1024> message;
};

}  // namespace urnic::abi
