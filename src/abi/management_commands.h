// The commands behind the kernel files that librdmacm and libibumad use. A process sends them all
// on one connection that opens no device, and what they made is freed when that closes.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

enum class FileKind : uint32_t {
  kMissing,
  kFile,
  kUnreadable,  ///< a file that opens, but whose reads fail
  kDirectory,
  kDevice,
};

/// Describes what the kernel would have at a path under /sys/class or /dev/infiniband.
struct LookUpFile {
  static constexpr Op kOp = Op::kLookUpFile;
  struct Reply {
    FileKind kind;
    uint32_t size;
    std::array<char, 8192> text;  ///< a file's content, or a directory's names, one on each line
  };
  std::array<char, 240> path;  ///< absolute, with no ".", ".." or spare slash
};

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
