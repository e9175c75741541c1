// What is known about a failure at the moment that it happens: numbers only, so that recording one
// neither allocates nor formats. Another thread puts it into words.
#pragma once

#include <optional>

#include "abi/explanation.h"
#include "transport/diagnostics/fault.h"
#include "transport/memory/region_bytes.h"
#include "transport/timeouts.h"
#include "wire/address.h"
#include "wire/opcode.h"
#include "wire/psn.h"

namespace urnic::transport {

/// Who is to hear of a queue pair's failures. The transport only passes it on.
struct Recipient {
  uint64_t context = 0;
  int32_t pid = 0;
  bool is_operator = false;
  abi::Verbosity verbosity = abi::Verbosity::kUnset;
};

/// Which check a key failed.
struct KeyFinding {
  enum class Problem : uint8_t {
    kNone,
    kNoSuchKey,
    kOtherContext,
    kOtherDomain,
    kStaleTag,  ///< `other` is the window's key
    kIsWindow,
    kNotWindow,
    kNotType2,
    kUnbound,
    kOtherQp,       ///< `other` is the QP that the window is bound to
    kMissingRight,  ///< `other` has the rights
    kOutOfRange,
    kNullRegion,
    kStillBound,
    kEmptyBind,
    kZeroBasedType1,
  };

  Problem problem = Problem::kNone;
  uint32_t key = 0;
  uint32_t other = 0;
  // What was asked for, and what the key covers.
  uint64_t address = 0;
  uint64_t length = 0;
  uint64_t start = 0;
  uint64_t size = 0;
};

/// What only the finder of a fault knows. The fault decides which members have a meaning.
struct Evidence {
  wire::Operation operation = wire::Operation::kUnknown;
  uint8_t opcode = 0;  ///< of the work request, or else of the peer's packet
  std::optional<uint64_t> wr_id;
  KeyFinding key;
  uint64_t address = 0;
  uint64_t actual = 0;
  uint64_t allowed = 0;
  bool program_has_ended = false;
  ExtentKind extent_kind = ExtentKind::kCopied;  ///< of the bytes that could not be reached
  // The sender of a datagram.
  wire::IpAddress source{};
  wire::Qpn source_qp{};
};

/// A queue pair's settings, which outlive it.
struct QpSketch {
  wire::Qpn number{};
  uint32_t incarnation = 0;
  ibv_qp_type type{};
  ibv_qp_state state{};
  Recipient recipient;
  wire::IpAddress address{};
  wire::IpAddress peer_address{};
  wire::Qpn peer_number{};
  uint32_t mtu_bytes = 0;
  wire::Psn first_send_psn;
  wire::Psn first_receive_psn;
  uint8_t timeout = 0;
  uint8_t retry_count = 0;
  uint8_t rnr_retry = 0;
  bool has_srq = false;
};

struct Incident {
  Fault fault = Fault::kNone;
  bool is_drop = false;  ///< an unreliable QP lost a message, and carries on
  QpSketch qp;
  Evidence evidence;
};

}  // namespace urnic::transport
