// How several programs come to share one device context's domains, regions and device memory.
//
// Each has a connection of its own, with its own queues, doorbells and address space. What they
// pass to each other is the context's command descriptor, ibv_context.cmd_fd. That is a socket
// which carries nothing: holding it is the right to import, and keeps the shared objects alive.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

/// Follows Open. The reply passes a new command descriptor.
struct ExportContext {
  static constexpr Op kOp = Op::kExportContext;
  using Reply = Done;
};

/// Passes a command descriptor, to learn which device to open. It needs no open device.
struct FindContext {
  static constexpr Op kOp = Op::kFindContext;
  struct Reply {
    DeviceName device;
  };
};

/// Follows Open, in place of ExportContext, and passes a command descriptor.
struct ImportContext {
  static constexpr Op kOp = Op::kImportContext;
  using Reply = Done;
};

/// Only checks the handle.
struct ImportPd {
  static constexpr Op kOp = Op::kImportPd;
  using Reply = Done;
  Handle pd;
};

struct QueryRegion {
  static constexpr Op kOp = Op::kQueryRegion;
  struct Reply {
    uint32_t exists;
    uint32_t key;
    uint32_t access;
    uint64_t length;
    uint64_t iova;
  };
  Handle region;
};

/// The reply passes the memfd that holds it.
struct ImportDeviceMemory {
  static constexpr Op kOp = Op::kImportDeviceMemory;
  struct Reply {
    uint64_t length;
  };
  Handle device_memory;
};

}  // namespace urnic::abi
