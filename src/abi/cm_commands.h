// The commands behind /dev/infiniband/rdma_cm.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

/// The reply passes a socket that is readable exactly when an event waits.
struct OpenCmChannel {
  static constexpr Op kOp = Op::kOpenCmChannel;
  using Reply = Created;
};

/// One write to the rdma_cm device.
struct CmCommand {
  static constexpr Op kOp = Op::kCmCommand;
  struct Reply {
    uint32_t size;  ///< zero if there is no response, or no event
    std::array<uint8_t, 384> bytes;
  };
  Handle channel;
  uint32_t command;
  std::array<uint8_t, 384> bytes;
  uint64_t option_value;  ///< the start of what the command's `optval` points to
};

}  // namespace urnic::abi
