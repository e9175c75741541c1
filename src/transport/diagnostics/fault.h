// Everything that can go wrong with a queue pair, and what each side is told. A new fault is one
// name and one row. Its number is the `vendor_err` of the completion that reports it.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <optional>
#include <string_view>

#include "transport/diagnostics/counters.h"
#include "wire/roce_headers.h"

namespace urnic::transport {

enum class Fault : uint8_t {
  kNone,
  // Found by the requester.
  kBadEntry,
  kMessageTooLong,
  kLocalKey,
  kLocalMemory,
  kBindRefused,
  kRetriesExhausted,
  kRnrRetriesExhausted,
  kBadResponse,
  kPeerInvalidRequest,
  kPeerAccessError,
  kPeerOperationalError,
  // Found by the responder.
  kOpcodeOutOfOrder,
  kBadPacketLength,
  kOperationDisabled,
  kMisalignedAtomic,
  kTooManyReads,
  kUnknownSrq,
  kRemoteKey,
  kRemoteKeyWithImmediate,
  kInvalidateRefused,
  kReceiveTooSmall,
  kReceiveKey,
  kReceiveMemory,
  kTargetMemory,
  // Found by neither.
  kCqOverrun,
  // Only ever the reason for dropping an unreliable message.
  kNoReceive,
  kWrongQkey,
  kNotReady,
  kWrongPeer,
  // On the operator's command.
  kForcedError,
  kForcedStatus,
  kDeviceFatal,
};

struct FaultInfo {
  Fault fault;
  ibv_wc_status status;  ///< of the work request at fault; a flush if none is
  std::optional<wire::Nak> nak;
  std::optional<ibv_event_type> event;
  std::optional<Counter> counter;  ///< besides those that count error completions
  std::string_view explanation;
};

namespace detail {

using enum Fault;
using wire::Nak;

// clang-format off
inline constexpr std::array kFaults = std::to_array<FaultInfo>({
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
   "the peer did not answer within retry_cnt retries"},
  {kRnrRetriesExhausted, IBV_WC_RNR_RETRY_EXC_ERR, {}, {}, Counter::kRnrRetriesExceeded,
   "the peer posted no receive within rnr_retry retries"},
  {kBadResponse, IBV_WC_BAD_RESP_ERR, {}, {}, {},
   "the peer's response does not fit the request"},
  {kPeerInvalidRequest, IBV_WC_REM_INV_REQ_ERR, {}, {}, Counter::kRemoteInvalidRequest,
   "the peer found the request invalid"},
  {kPeerAccessError, IBV_WC_REM_ACCESS_ERR, {}, {}, Counter::kRemoteAccessError,
   "the peer refused the remote key or range"},
  {kPeerOperationalError, IBV_WC_REM_OP_ERR, {}, {}, {},
   "the peer could not carry out the request"},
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
   "a completion queue of this QP overflowed"},
  {kNoReceive, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "no receive is posted"},
  {kWrongQkey, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "the Q_Key is not the QP's"},
  {kNotReady, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "the QP has not reached RTR"},
  {kWrongPeer, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "the sender is not the QP's peer"},
  {kForcedError, IBV_WC_WR_FLUSH_ERR, {}, IBV_EVENT_QP_FATAL, {},
   "it was forced into the error state on command"},
  {kForcedStatus, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "a completion was failed on command"},
  {kDeviceFatal, IBV_WC_WR_FLUSH_ERR, {}, {}, {}, "its device had a fatal error on command"},
});
// clang-format on

constexpr bool rows_are_in_order() {
  for (size_t i = 0; i < kFaults.size(); ++i) {
    if (static_cast<size_t>(kFaults[i].fault) != i) return false;
  }
  return kFaults.back().fault == kDeviceFatal;
}
static_assert(rows_are_in_order());

}  // namespace detail

constexpr const FaultInfo& info_of(Fault fault) {
  return detail::kFaults[static_cast<size_t>(fault)];
}

}  // namespace urnic::transport
