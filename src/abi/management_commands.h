// The commands behind the kernel files that librdmacm and libibumad use. A process sends them all
// on one connection that opens no device, and what they made is freed when that closes.
#pragma once

#include "abi/cm_commands.h"
#include "abi/commands.h"
#include "abi/sysfs_commands.h"

namespace urnic::abi {

/// The reply passes the socket on which MADs arrive.
struct OpenMadPort {
  static constexpr Op kOp = Op::kOpenMadPort;
  using Reply = Created;
  uint32_t index;
};

/// The reply's handle is the agent's id.
struct RegisterAgent {
  static constexpr Op kOp = Op::kRegisterAgent;
  using Reply = Created;
  Handle port;
  uint32_t qp_number;
  uint8_t management_class;
  uint8_t class_version;
  std::array<uint64_t, 2> methods;  ///< the requests that it wants to receive
  uint32_t oui;                     ///< of a vendor class
};

struct UnregisterAgent {
  static constexpr Op kOp = Op::kUnregisterAgent;
  using Reply = Done;
  Handle port;
  uint32_t agent;
};

struct SendMad {
  static constexpr Op kOp = Op::kSendMad;
  using Reply = Done;
  Handle port;
  uint32_t size;
  std::array<uint8_t, 8128> bytes;
};

struct CloseFile {
  static constexpr Op kOp = Op::kCloseFile;
  using Reply = Done;
  Handle handle;
};

}  // namespace urnic::abi
