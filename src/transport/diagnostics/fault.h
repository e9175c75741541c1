// Everything that can go wrong with a queue pair, and what each side is told. A new fault is one
// name and one row. Its number is the `vendor_err` of the completion that reports it, so a new
// fault takes the next free number, wherever it stands in the list.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

#include "transport/diagnostics/counters.h"
#include "wire/roce_headers.h"

namespace urnic::transport {

enum class Fault : uint8_t {
  kNone = 0,
  // Found by the requester.
  kBadEntry = 1,
  kMessageTooLong = 2,
  kLocalKey = 3,
  kLocalMemory = 4,
  kBindRefused = 5,
  kRetriesExhausted = 6,
  kRnrRetriesExhausted = 7,
  kBadResponse = 8,
  kPeerInvalidRequest = 9,
  kPeerAccessError = 10,
  kPeerOperationalError = 11,
  // Found by the responder.
  kOpcodeOutOfOrder = 12,
  kBadPacketLength = 13,
  kOperationDisabled = 14,
  kMisalignedAtomic = 15,
  kTooManyReads = 16,
  kUnknownSrq = 17,
  kRemoteKey = 18,
  kRemoteKeyWithImmediate = 19,
  kInvalidateRefused = 20,
  kReceiveTooSmall = 21,
  kReceiveKey = 22,
  kReceiveMemory = 23,
  kTargetMemory = 24,
  // Found by neither.
  kCqOverrun = 25,
  // Only ever the reason for dropping an unreliable message.
  kNoReceive = 26,
  kWrongQkey = 27,
  kNotReady = 28,
  kWrongPeer = 29,
  // On the operator's command.
  kForcedError = 30,
  kForcedStatus = 31,
  kDeviceFatal = 32,
};

struct FaultInfo {
  /// The three flags below, as a row spells them.
  enum Trait : unsigned { kInvolvesPeer = 1 << 0, kPeersNak = 1 << 1, kBlamesNoRequest = 1 << 2 };

  constexpr FaultInfo(Fault fault, ibv_wc_status status, std::optional<wire::Nak> nak,
                      std::optional<ibv_event_type> event, std::optional<Counter> counter,
                      std::string_view explanation, unsigned traits = 0)
      : fault(fault),
        status(status),
        nak(nak),
        event(event),
        counter(counter),
        explanation(explanation),
        involves_peer((traits & kInvolvesPeer) != 0),
        is_peers_nak((traits & kPeersNak) != 0),
        blames_no_request((traits & kBlamesNoRequest) != 0) {}

  Fault fault;
  ibv_wc_status status;  ///< of the work request at fault; a flush if none is
  std::optional<wire::Nak> nak;
  std::optional<ibv_event_type> event;
  std::optional<Counter> counter;  ///< besides those that count error completions
  std::string_view explanation;
  bool involves_peer;      ///< the requester saw only the symptom, and the cause may be at the peer
  bool is_peers_nak;       ///< the peer refused the request with a NAK
  bool blames_no_request;  ///< neither a work request nor a peer's request is at fault
};

namespace detail {

using enum Fault;
using enum FaultInfo::Trait;
using wire::Nak;

// clang-format off
inline constexpr std::array kFaultRows = std::to_array<FaultInfo>({
  {kNone, IBV_WC_WR_FLUSH_ERR, {}, {}, Counter::kRequesterFlush, "the QP is in the error state"},
  {kBadEntry, IBV_WC_LOC_QP_OP_ERR, {}, {}, {},
   "the work request is malformed, or its opcode is not for this type of QP"},
  {kMessageTooLong, IBV_WC_LOC_LEN_ERR, {}, {}, {},
   "the message's length is outside what the operation and the port allow"},
  {kLocalKey, IBV_WC_LOC_PROT_ERR, {}, {}, {},
   "a local key does not cover the buffer, or lacks the right"},
  {kLocalMemory, IBV_WC_LOC_PROT_ERR, {}, {}, {},
   "the buffer is registered but not mapped"},
  {kBindRefused, IBV_WC_MW_BIND_ERR, {}, {}, {},
   "the window cannot be bound or invalidated as asked"},
  {kRetriesExhausted, IBV_WC_RETRY_EXC_ERR, {}, {}, Counter::kRetriesExceeded,
   "the peer did not answer within retry_cnt retries", kInvolvesPeer},
  {kRnrRetriesExhausted, IBV_WC_RNR_RETRY_EXC_ERR, {}, {}, Counter::kRnrRetriesExceeded,
   "the peer posted no receive within rnr_retry retries", kInvolvesPeer},
  {kBadResponse, IBV_WC_BAD_RESP_ERR, {}, {}, {},
   "the peer's response does not fit the request", kInvolvesPeer},
  {kPeerInvalidRequest, IBV_WC_REM_INV_REQ_ERR, {}, {}, Counter::kRemoteInvalidRequest,
   "the peer found the request invalid", kInvolvesPeer | kPeersNak},
  {kPeerAccessError, IBV_WC_REM_ACCESS_ERR, {}, {}, Counter::kRemoteAccessError,
   "the peer refused the remote key or range", kInvolvesPeer | kPeersNak},
  {kPeerOperationalError, IBV_WC_REM_OP_ERR, {}, {}, {},
   "the peer could not carry out the request", kInvolvesPeer | kPeersNak},
  {kOpcodeOutOfOrder, IBV_WC_WR_FLUSH_ERR, Nak::kInvalidRequest, IBV_EVENT_QP_REQ_ERR,
   Counter::kInvalidRequest, "the packet's opcode cannot follow the one before it"},
  {kBadPacketLength, IBV_WC_WR_FLUSH_ERR, Nak::kInvalidRequest, IBV_EVENT_QP_REQ_ERR,
   Counter::kInvalidRequest, "the packet's length does not fit the path MTU or the message"},
  {kOperationDisabled, IBV_WC_WR_FLUSH_ERR, Nak::kInvalidRequest, IBV_EVENT_QP_REQ_ERR,
   Counter::kInvalidRequest, "qp_access_flags does not allow the operation"},
  {kMisalignedAtomic, IBV_WC_WR_FLUSH_ERR, Nak::kInvalidRequest, IBV_EVENT_QP_REQ_ERR,
   Counter::kInvalidRequest, "the atomic's address is not a multiple of 8"},
  {kTooManyReads, IBV_WC_WR_FLUSH_ERR, Nak::kInvalidRequest, IBV_EVENT_QP_REQ_ERR,
   Counter::kInvalidRequest, "the peer has more READs and atomics open than max_dest_rd_atomic"},
  {kUnknownSrq, IBV_WC_WR_FLUSH_ERR, Nak::kInvalidRequest, IBV_EVENT_QP_REQ_ERR,
   Counter::kInvalidRequest, "the XRC domain has no SRQ of that number"},
  {kRemoteKey, IBV_WC_WR_FLUSH_ERR, Nak::kRemoteAccessError, IBV_EVENT_QP_ACCESS_ERR,
   Counter::kAccessRefused, "the remote key does not cover the range, or lacks the right"},
  {kRemoteKeyWithImmediate, IBV_WC_LOC_ACCESS_ERR, Nak::kRemoteAccessError, {},
   Counter::kAccessRefused, "the remote key does not cover the range, or lacks the right"},
  {kInvalidateRefused, IBV_WC_LOC_ACCESS_ERR, Nak::kRemoteAccessError, {},
   Counter::kAccessRefused, "the key to invalidate is not a type 2 window bound to this QP"},
  {kReceiveTooSmall, IBV_WC_LOC_LEN_ERR, Nak::kInvalidRequest, {},
   Counter::kLocalLengthError, "the message is longer than the receive"},
  {kReceiveKey, IBV_WC_LOC_PROT_ERR, Nak::kRemoteOperationalError, {},
   {}, "a local key does not cover the receive, or lacks the right"},
  {kReceiveMemory, IBV_WC_LOC_PROT_ERR, Nak::kRemoteOperationalError, {},
   {}, "the receive's buffer is registered but not mapped"},
  {kTargetMemory, IBV_WC_WR_FLUSH_ERR, Nak::kRemoteAccessError, IBV_EVENT_QP_ACCESS_ERR,
   Counter::kAccessRefused, "the range is registered but not mapped"},
  {kCqOverrun, IBV_WC_WR_FLUSH_ERR, {}, IBV_EVENT_QP_FATAL, Counter::kCqOverrun,
   "a completion queue of this QP overflowed", kBlamesNoRequest},
  {kNoReceive, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "no receive is posted", kBlamesNoRequest},
  {kWrongQkey, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "the Q_Key is not the QP's", kBlamesNoRequest},
  {kNotReady, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "the QP has not reached RTR", kBlamesNoRequest},
  {kWrongPeer, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "the sender is not the QP's peer",
   kBlamesNoRequest},
  {kForcedError, IBV_WC_WR_FLUSH_ERR, {}, IBV_EVENT_QP_FATAL, {},
   "it was forced into the error state on command", kBlamesNoRequest},
  {kForcedStatus, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "a completion was failed on command",
   kBlamesNoRequest},
  {kDeviceFatal, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "its device had a fatal error on command",
   kBlamesNoRequest},
});
// clang-format on

/// The rows by number. It does not compile unless each number up to the highest has one row.
inline constexpr auto kFaults = [] {
  auto table = kFaultRows;
  std::array<bool, kFaultRows.size()> is_taken{};
  for (const FaultInfo& row : kFaultRows) {
    const auto number = static_cast<size_t>(row.fault);
    if (std::exchange(is_taken.at(number), true)) std::abort();
    table.at(number) = row;
  }
  return table;
}();

}  // namespace detail

inline constexpr size_t kFaultCount = detail::kFaults.size();

constexpr const FaultInfo& info_of(Fault fault) {
  return detail::kFaults[static_cast<size_t>(fault)];
}

}  // namespace urnic::transport
