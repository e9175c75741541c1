// Every counted event of a device. Where mlx5 has a counter for the same thing, it has that name.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace urnic::transport {

// clang-format off
#define URNIC_COUNTERS(X) \
  X(kRxPackets, "rx_packets") \
  X(kRxBytes, "rx_bytes") \
  X(kTxPackets, "tx_packets") \
  X(kTxBytes, "tx_bytes") \
  X(kRxMulticast, "rx_multicast_packets") \
  X(kTxMulticast, "tx_multicast_packets") \
  X(kRxMads, "rx_mads") \
  X(kTxMads, "tx_mads") \
  X(kLoopbackPackets, "loopback_packets") \
  X(kRxRocePackets, "rx_roce_packets") \
  X(kRxSteeredPackets, "rx_steered_packets") \
  X(kRxQpPackets, "rx_qp_packets") \
  X(kTxQpPackets, "tx_qp_packets") \
  X(kTxRawPackets, "tx_raw_packets") \
  X(kRxWriteRequests, "rx_write_requests") \
  X(kRxReadRequests, "rx_read_requests") \
  X(kRxAtomicRequests, "rx_atomic_requests") \
  X(kDmaReadShared, "dma_read_shared_bytes") \
  X(kDmaReadCopied, "dma_read_copied_bytes") \
  X(kDmaWriteShared, "dma_write_shared_bytes") \
  X(kDmaWriteCopied, "dma_write_copied_bytes") \
  X(kEcnMarked, "np_ecn_marked_roce_packets") \
  X(kCnpSent, "np_cnp_sent") \
  X(kCnpHandled, "rp_cnp_handled") \
  X(kCnpIgnored, "rp_cnp_ignored") \
  X(kNeighbourRequests, "neighbour_requests") \
  X(kNeighbourReplies, "neighbour_replies") \
  X(kEchoReplies, "echo_replies") \
  X(kDuplicateRequest, "duplicate_request") \
  X(kOutOfSequence, "out_of_sequence") \
  X(kOutOfBuffer, "out_of_buffer") \
  X(kSequenceNakReceived, "packet_seq_err") \
  X(kImpliedNak, "implied_nak_seq_err") \
  X(kRnrNakReceived, "rnr_nak_retry_err") \
  X(kAckTimeout, "local_ack_timeout_err") \
  X(kLossProbe, "loss_probes") \
  X(kRequesterError, "req_cqe_error") \
  X(kRequesterFlush, "req_cqe_flush_error") \
  X(kResponderError, "resp_cqe_error") \
  X(kResponderFlush, "resp_cqe_flush_error") \
  X(kRemoteInvalidRequest, "req_remote_invalid_request") \
  X(kRemoteAccessError, "req_remote_access_errors") \
  X(kRetriesExceeded, "req_transport_retries_exceeded") \
  X(kRnrRetriesExceeded, "req_rnr_retries_exceeded") \
  X(kLocalLengthError, "resp_local_length_error") \
  X(kAccessRefused, "resp_remote_access_errors") \
  X(kInvalidRequest, "resp_invalid_request") \
  X(kIcrcErrors, "rx_icrc_encapsulated") \
  X(kCqOverrun, "cq_overrun") \
  X(kFaultDelayed, "fault_delayed") \
  X(kFaultDuplicated, "fault_duplicated") \
  X(kFaultReordered, "fault_reordered") \
  X(kFaultCorrupted, "fault_corrupted") \
  X(kFaultMarked, "fault_ecn_marked") \
  X(kCaptureMissed, "capture_missed") \
  X(kDropTruncated, "drop_truncated") \
  X(kDropTooLong, "drop_too_long") \
  X(kDropBadIpHeader, "drop_bad_ip_header") \
  X(kDropBadUdpLength, "drop_bad_udp_length") \
  X(kDropBadChecksum, "drop_bad_checksum") \
  X(kDropRoceWithOptions, "drop_roce_with_ip_options") \
  X(kDropBadRoceVersion, "drop_bad_roce_version") \
  X(kDropUnknownOpcode, "drop_unknown_opcode") \
  X(kDropBadRoceLength, "drop_bad_roce_length") \
  X(kDropBadIcrc, "drop_bad_icrc") \
  X(kDropOtherMac, "drop_other_mac") \
  X(kDropOtherVlan, "drop_other_vlan") \
  X(kDropOtherAddress, "drop_other_address") \
  X(kDropUnclaimed, "drop_unclaimed") \
  X(kDropByRule, "drop_by_rule") \
  X(kDropByFault, "drop_by_fault") \
  X(kDropPortDown, "drop_port_down") \
  X(kDropUnknownQp, "drop_unknown_qp") \
  X(kDropWrongService, "drop_wrong_transport") \
  X(kDropQpNotReady, "drop_qp_not_ready") \
  X(kDropBadPkey, "drop_bad_pkey") \
  X(kDropBadQkey, "drop_bad_qkey") \
  X(kDropWrongPeer, "drop_wrong_peer") \
  X(kDropStaleResponse, "drop_stale_response") \
  X(kDropBrokenMessage, "drop_broken_uc_message") \
  X(kDropReceiveTooSmall, "drop_receive_too_small") \
  X(kDropBadMad, "drop_bad_mad") \
  X(kDropNoNeighbour, "drop_no_neighbour") \
  X(kDropHoldOverflow, "drop_hold_overflow") \
  X(kDropRxOverflow, "drop_rx_overflow") \
  X(kDropTxOverflow, "drop_tx_overflow")
// clang-format on

enum class Counter : uint8_t {
#define URNIC_COUNTER_ID(id, name) id,
  URNIC_COUNTERS(URNIC_COUNTER_ID)
#undef URNIC_COUNTER_ID
};

inline constexpr std::array kCounterNames = {
#define URNIC_COUNTER_NAME(id, name) std::string_view(name),
    URNIC_COUNTERS(URNIC_COUNTER_NAME)
#undef URNIC_COUNTER_NAME
};

#undef URNIC_COUNTERS

/// Whether the packet that is counted went no further.
constexpr bool is_drop(Counter counter) {
  return counter >= Counter::kDropTruncated || counter == Counter::kDuplicateRequest ||
         counter == Counter::kOutOfSequence || counter == Counter::kOutOfBuffer;
}

constexpr std::string_view name_of(Counter counter) {
  return kCounterNames[static_cast<size_t>(counter)];
}

struct Counters {
  std::array<uint64_t, kCounterNames.size()> values{};
  /// Cleared before a packet is handled, this tells a capture what became of it.
  std::optional<Counter> last_drop;

  void add(Counter counter, uint64_t amount = 1) {
    values[static_cast<size_t>(counter)] += amount;
    if (is_drop(counter)) last_drop = counter;
  }
  uint64_t operator[](Counter counter) const { return values[static_cast<size_t>(counter)]; }
};

}  // namespace urnic::transport
