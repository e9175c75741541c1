// What the shim asks of the daemon. One connection is one device context: it starts with Open, and
// all that it made is freed when it closes, but for what import_commands.h shares. A command is a
// CommandHeader and one of the structures below; a reply is a ReplyHeader and the command's Reply,
// or the reason for an error as text.
//
// This protocol is private to one build. Scripts use the JSON protocol on the same socket.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "abi/device_numbers.h"
#include "abi/explanation.h"
#include "abi/fingerprint.h"
#include "abi/work_queue.h"

namespace urnic::abi {

/// No JSON text starts with this byte.
inline constexpr uint8_t kCommandMarker = 0xfe;

enum class Op : uint16_t {
  kListDevices,
  kNetlinkRequest,
  kMatchAddress,
  kFindMemory,
  kGrowFile,
  kOpen,
  kExplain,
  kNoteRefusal,
  kQueryDevice,
  kQueryPort,
  kQueryClock,
  kDestroy,
  kGetDoorbellPage,
  kAddSegment,
  kAllocPd,
  kOpenXrcd,
  kRegisterRegion,
  kRegisterExtents,
  kRegisterFile,
  kSetExtents,
  kHoldMemory,
  kAllocWindow,
  kAllocDeviceMemory,
  kCreateChannel,
  kCreateCq,
  kResizeCq,
  kCreateSrq,
  kModifySrq,
  kCreateQp,
  kOpenQp,
  kModifyQp,
  kQueryQp,
  kCreateAh,
  kCreateFlow,
  kCreateCounters,
  kReadCounters,
  kCreateWq,
  kModifyWq,
  kCreateIndirectionTable,
  kCreateRssQp,
  kAttachGroup,
  // import_commands.h
  kExportContext,
  kFindContext,
  kImportContext,
  kImportPd,
  kQueryRegion,
  kImportDeviceMemory,
  // management_commands.h
  kLookUpFile,
  kOpenCmChannel,
  kCmCommand,
  kOpenMadPort,
  kRegisterAgent,
  kUnregisterAgent,
  kSendMad,
  kCloseFile,
  // check_commands.h
  kStartCheck,
  kAddShadowSegment,
  kMarkFreed,
};

/// The two headers never change, so that any daemon can tell any shim that they do not match.
struct CommandHeader {
  uint8_t marker = kCommandMarker;
  ShortFingerprint fingerprint = short_fingerprint();
  Op op;
  uint16_t size;
};

struct ReplyHeader {
  int32_t error;
  uint32_t size;
};

template <typename Message>
std::span<const uint8_t> bytes_of(const Message& message) {
  return {reinterpret_cast<const uint8_t*>(&message), sizeof(Message)};
}

template <typename Message>
std::span<uint8_t> writable_bytes_of(Message& message) {
  return {reinterpret_cast<uint8_t*>(&message), sizeof(Message)};
}

/// Names an object within its context. Zero is none. A device gives out 2^32 before it repeats one.
using Handle = uint32_t;

/// What is written to a completion channel or to a context's pipe of asynchronous events.
struct Event {
  Handle object;  ///< zero for the port or the device
  uint32_t type;  ///< ibv_event_type; unused on a completion channel
};

/// Where a queue's memory is.
struct Placement {
  Handle segment;
  uint64_t offset;
};

using DeviceName = std::array<char, IBV_SYSFS_NAME_MAX>;

/// The text in an array that is padded with zeros.
template <size_t kSize>
std::string_view text_in(const std::array<char, kSize>& array) {
  return {array.data(), ::strnlen(array.data(), kSize)};
}

struct Done {};

struct Created {
  Handle handle;
  uint32_t number;    ///< the object's QP number, SRQ number or memory key, if it has one
  uint32_t doorbell;  ///< a queue pair's doorbell_id()
};

struct ListDevices {
  static constexpr Op kOp = Op::kListDevices;
  struct Device {
    DeviceName name;
    uint64_t guid;  ///< in network order
  };
  struct Reply {
    uint32_t count;
    std::array<Device, kMaxSocketDevices> devices;
  };
};

/// How the daemon's devices stand to an address. It needs no open device.
struct MatchAddress {
  static constexpr Op kOp = Op::kMatchAddress;
  struct Reply {
    uint32_t is_own;
    uint32_t has_route;  ///< other than a default route
  };
  ibv_gid address;
};

/// A word in the program's memory, on which the daemon tries its access. Unless `is_unguarded`, it
/// is also the guard: a word that stays for as long as the context, where no other program has one.
struct MemoryProbe {
  uint64_t address;
  uint64_t value;
  uint32_t is_unguarded;
  int32_t file_error;  ///< why the program could not open its /proc/self/mem, or 0
};

/// Passes a sealed memfd for the DoorbellPage and, if it can be opened, /proc/self/mem. The reply
/// passes the eventfd that wakes the daemon, and the pipe of asynchronous events.
struct Open {
  static constexpr Op kOp = Op::kOpen;
  struct Reply {
    uint32_t maps_pages;  ///< whether the daemon maps shared extents
    uint32_t serves_one_run;
    uint32_t keeps_fabric_time;  ///< the device's clock is that of QueryClock, not CLOCK_MONOTONIC
  };
  DeviceName device;
  MemoryProbe probe;
  Verbosity verbosity;
};

using ExplanationLine = std::array<char, 1024>;

/// The next explanation that the context has not been given.
struct Explain {
  static constexpr Op kOp = Op::kExplain;
  struct Reply {
    ExplanationLine line;  ///< empty if there is none
    Weight weight;
    Ruling ruling;
  };
  Verbosity verbosity;
};

/// Tells of a refused verb, and asks whether to print its line. It needs no open device.
struct NoteRefusal {
  static constexpr Op kOp = Op::kNoteRefusal;
  struct Reply {
    Ruling ruling;
  };
  DeviceName device;  ///< empty if it is not known
  ExplanationLine line;
  Verbosity verbosity;
  Weight weight;
  uint8_t is_known;  ///< the daemon's journal has it already
};

struct QueryDevice {
  static constexpr Op kOp = Op::kQueryDevice;
  using Reply = ibv_device_attr_ex;
};

struct QueryPort {
  static constexpr Op kOp = Op::kQueryPort;
  struct Reply {
    ibv_port_attr attributes;
    uint32_t interface_index;
    std::array<ibv_gid, kGidTableSize> gids;  ///< an unused entry is zero
  };
};

/// The clock from which the device takes the timestamps of completions.
struct QueryClock {
  static constexpr Op kOp = Op::kQueryClock;
  struct Reply {
    uint64_t nanoseconds;
  };
};

struct Destroy {
  static constexpr Op kOp = Op::kDestroy;
  using Reply = Done;
  Handle handle;
};

/// For a page other than the first, which a new queue pair's doorbell has named. The reply passes
/// the page's memfd and its eventfd.
struct GetDoorbellPage {
  static constexpr Op kOp = Op::kGetDoorbellPage;
  using Reply = Done;
  uint32_t index;
};

/// Passes a memfd, sealed against shrinking, in which queues can then be placed.
struct AddSegment {
  static constexpr Op kOp = Op::kAddSegment;
  using Reply = Created;
};

struct AllocPd {
  static constexpr Op kOp = Op::kAllocPd;
  using Reply = Created;
};

/// Passes the file that names the domain, unless the domain is private.
struct OpenXrcd {
  static constexpr Op kOp = Op::kOpenXrcd;
  using Reply = Created;
  int32_t open_flags;
};

struct RegisterRegion {
  static constexpr Op kOp = Op::kRegisterRegion;
  using Reply = Created;
  Handle replaces;  ///< a region to change in place, keeping its key
  Handle pd;
  Handle device_memory;  ///< the device memory that `address` is an offset in, if any
  uint32_t access;
  uint32_t is_null;  ///< reads give zeros and writes vanish
  uint64_t address;
  uint64_t length;
  uint64_t iova;           ///< what work requests and peers call `address`
  uint32_t keeps_extents;  ///< with `replaces`: only the domain and the access change
};

struct AllocWindow {
  static constexpr Op kOp = Op::kAllocWindow;
  using Reply = Created;
  Handle pd;
  uint32_t type;  ///< ibv_mw_type
};

/// The program then maps it with ImportDeviceMemory.
struct AllocDeviceMemory {
  static constexpr Op kOp = Op::kAllocDeviceMemory;
  using Reply = Created;
  uint64_t length;
};

/// The reply passes the pipe to read.
struct CreateChannel {
  static constexpr Op kOp = Op::kCreateChannel;
  using Reply = Created;
};

struct CreateCq {
  static constexpr Op kOp = Op::kCreateCq;
  using Reply = Created;
  Placement memory;
  uint32_t entries;
  Handle channel;
  uint32_t ignore_overrun;
};

/// The entries not yet polled move to the start of the new ring.
struct ResizeCq {
  static constexpr Op kOp = Op::kResizeCq;
  using Reply = Done;
  Handle cq;
  uint32_t entries;
  Placement memory;
};

struct CreateSrq {
  static constexpr Op kOp = Op::kCreateSrq;
  using Reply = Created;
  Placement memory;
  uint32_t max_wr;
  uint32_t max_sge;
  Handle pd;
  Handle xrcd;  ///< with `cq`, for an XRC SRQ
  Handle cq;
};

/// With an empty mask it only queries.
struct ModifySrq {
  static constexpr Op kOp = Op::kModifySrq;
  using Reply = ibv_srq_attr;
  Handle srq;
  uint32_t mask;  ///< ibv_srq_attr_mask
  uint32_t max_wr;
  uint32_t limit;
  Placement memory;  ///< the new ring, for IBV_SRQ_MAX_WR
};

struct CreateQp {
  static constexpr Op kOp = Op::kCreateQp;
  using Reply = Created;
  uint32_t type;   ///< ibv_qp_type
  uint32_t flags;  ///< ibv_qp_create_flags
  uint32_t signal_all;
  ibv_qp_cap cap;
  Handle pd;
  Handle xrcd;
  Handle send_cq;
  Handle receive_cq;
  Handle srq;
  Placement send_memory;
  Placement receive_memory;
  uint64_t send_cookie;
  uint64_t receive_cookie;
};

struct OpenQp {
  static constexpr Op kOp = Op::kOpenQp;
  using Reply = Created;
  Handle xrcd;
  uint32_t qp_number;
};

struct ModifyQp {
  static constexpr Op kOp = Op::kModifyQp;
  using Reply = Done;
  Handle qp;
  uint32_t mask;  ///< ibv_qp_attr_mask
  ibv_qp_attr attributes;
};

struct QueryQp {
  static constexpr Op kOp = Op::kQueryQp;
  using Reply = ibv_qp_attr;
  Handle qp;
};

struct AttachGroup {
  static constexpr Op kOp = Op::kAttachGroup;
  using Reply = Done;
  Handle qp;
  uint32_t attach;  ///< or else detach
  ibv_gid group;
};

/// With no `pd`, it resolves the address and makes no handle.
struct CreateAh {
  static constexpr Op kOp = Op::kCreateAh;
  struct Reply {
    Handle handle;
    uint16_t vlan;  ///< 0xffff for none
    AddressVector vector;
  };
  Handle pd;
  ibv_ah_attr attributes;
};

/// A spec that counts holds the counters' handle in place of the pointer.
struct CreateFlow {
  static constexpr Op kOp = Op::kCreateFlow;
  using Reply = Created;
  Handle qp;
  uint32_t size;
  std::array<uint8_t, 1024> attr_and_specs;
};

struct CreateCounters {
  static constexpr Op kOp = Op::kCreateCounters;
  using Reply = Created;
};

/// The sums over every flow that counts, or has counted, into the object.
struct ReadCounters {
  static constexpr Op kOp = Op::kReadCounters;
  struct Reply {
    uint64_t packets;
    uint64_t bytes;
    uint32_t flows;  ///< that count into it now
    uint32_t ever_bound;
  };
  Handle counters;
};

/// To the daemon, a work queue is a raw packet QP that only receives.
struct CreateWq {
  static constexpr Op kOp = Op::kCreateWq;
  using Reply = Created;
  Placement memory;
  uint64_t cookie;
  uint32_t max_wr;
  uint32_t max_sge;
  Handle pd;
  Handle cq;
  uint32_t strips_vlan;
};

struct ModifyWq {
  static constexpr Op kOp = Op::kModifyWq;
  using Reply = Done;
  Handle wq;
  ibv_wq_attr attributes;
};

struct CreateIndirectionTable {
  static constexpr Op kOp = Op::kCreateIndirectionTable;
  using Reply = Created;
  uint32_t size;
  std::array<Handle, kMaxIndirectionEntries> wqs;
};

/// A QP with no queues, whose frames go to the work queue that their Toeplitz hash picks.
struct CreateRssQp {
  static constexpr Op kOp = Op::kCreateRssQp;
  using Reply = Created;
  Handle pd;
  Handle table;
  uint64_t fields;  ///< ibv_rx_hash_fields
  std::array<uint8_t, 40> key;
};

}  // namespace urnic::abi
