// The commands behind /dev/infiniband/rdma_cm.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

// What Linux 6.18 added to <rdma/rdma_user_cm.h>. The header that the build finds may be older.
inline constexpr uint32_t kCmResolveIbService = 23;
inline constexpr uint32_t kCmWriteEvent = 24;
inline constexpr uint32_t kCmQueryIbService = 3;

/// The start of rdma_ucm_write_cm_event. The rest is unused.
struct CmWriteEvent {
  uint32_t id;
  uint32_t reserved;
  uint32_t event;
  uint32_t status;
  uint64_t argument;
};

/// The values of rdma_cm_event_type.
enum class CmEventType : uint32_t {
  kAddressResolved,
  kAddressError,
  kRouteResolved,
  kRouteError,
  kConnectRequest,
  kConnectResponse,
  kConnectError,
  kUnreachable,
  kRejected,
  kEstablished,
  kDisconnected,
  kDeviceRemoval,
  kMulticastJoin,
  kMulticastError,
  kAddressChange,
  kTimeWaitExit,
  kAddressInfoResolved,
  kAddressInfoError,
  kUser,
  kInternal,
};

/// The shortest buffer that takes an event: an rdma_ucm_event_resp up to the end of `param`.
inline constexpr size_t kShortestCmEvent = 324;

/// The longest value of an option, which is the most that Linux can allocate at once.
inline constexpr uint32_t kLongestCmOption = 4 << 20;

/// The flags of an ib_path_rec_data that is the primary path, for both directions and for
/// management traffic too.
inline constexpr uint32_t kPrimaryPathFlags = 0x01 | 0x02 | 0x08 | 0x20;

/// The reply passes a socket that is readable exactly when an event waits.
struct OpenCmChannel {
  static constexpr Op kOp = Op::kOpenCmChannel;
  using Reply = Created;
};

/// What the shim must know of an id, to report its device's removal once the daemon has gone.
struct CmIdStatus {
  enum Kind : uint32_t { kNone, kWithoutDevice, kOnDevice };

  Kind kind;
  uint32_t id;
  uint64_t uid;
  uint32_t events_reported;
  uint32_t reserved;
};

/// One write to the rdma_cm device. The shim follows the pointers and descriptors in it.
struct CmCommand {
  static constexpr Op kOp = Op::kCmCommand;
  struct Reply {
    uint32_t size;  ///< zero if there is no response, or no event
    std::array<uint8_t, 388> bytes;
    CmIdStatus status;  ///< of the id that the command or the event was for
  };
  Handle channel;
  uint32_t command;
  uint16_t in;                ///< from the header: the command's length
  uint16_t out;               ///< from the header: the room for the response
  uint32_t has_null_pointer;  ///< to its response, or to its option's value
  Handle old_channel;         ///< the one that MIGRATE_ID names by its descriptor
  std::array<uint8_t, 384> bytes;
  /// The start of an option's value. Of a list of paths, the primary one.
  std::array<uint8_t, 72> option_value;
};

}  // namespace urnic::abi
