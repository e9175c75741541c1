// Every counted event of a device. A new counter is one row, and the order of the rows means
// nothing.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

namespace urnic::transport {

struct CounterInfo {
  std::string_view name;
  bool is_drop = false;  ///< the packet that is counted went no further
  /// The frame was malformed, so the performance agent counts it as a receive error.
  bool is_damage = false;
  /// For what a fault rule did to a frame: its bit among the marks that the frame then carries.
  uint8_t mark = 0;
};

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
  X(kRxHandedOver, "rx_handed_over_packets") \
  X(kRxQpPackets, "rx_qp_packets") \
  X(kRxOffloadedPackets, "rx_offloaded_packets") \
  X(kRxLentBytes, "rx_lent_bytes") \
  X(kTxQpPackets, "tx_qp_packets") \
  X(kTxRawPackets, "tx_raw_packets") \
  X(kTxPortChecksums, "tx_port_checksums") \
  X(kRxWriteRequests, "rx_write_requests") \
  X(kRxReadRequests, "rx_read_requests") \
  X(kRxAtomicRequests, "rx_atomic_requests") \
  X(kDmaReadShared, "dma_read_shared_bytes") \
  X(kDmaReadCopied, "dma_read_copied_bytes") \
  X(kDmaWriteShared, "dma_write_shared_bytes") \
  X(kDmaWriteCopied, "dma_write_copied_bytes") \
  X(kDmaStalls, "dma_stalls") \
  X(kEcnMarked, "np_ecn_marked_roce_packets") \
  X(kCnpSent, "np_cnp_sent") \
  X(kCnpHandled, "rp_cnp_handled") \
  X(kCnpIgnored, "rp_cnp_ignored") \
  X(kNeighbourRequests, "neighbour_requests") \
  X(kNeighbourReplies, "neighbour_replies") \
  X(kEchoReplies, "echo_replies") \
  X(kDuplicateRequest, "duplicate_request", .is_drop = true) \
  X(kOutOfSequence, "out_of_sequence", .is_drop = true) \
  X(kOutOfBuffer, "out_of_buffer", .is_drop = true) \
  X(kSequenceNakReceived, "packet_seq_err") \
  X(kImpliedNak, "implied_nak_seq_err") \
  X(kRnrNakReceived, "rnr_nak_retry_err") \
  X(kAckTimeout, "local_ack_timeout_err") \
  X(kLossProbe, "loss_probes") \
  X(kResentPackets, "resent_packets") \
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
  X(kFaultDelayed, "fault_delayed", .mark = 1 << 0) \
  X(kFaultDuplicated, "fault_duplicated", .mark = 1 << 1) \
  X(kFaultReordered, "fault_reordered", .mark = 1 << 2) \
  X(kFaultCorrupted, "fault_corrupted", .mark = 1 << 3) \
  X(kFaultMarked, "fault_ecn_marked", .mark = 1 << 4) \
  X(kCaptureMissed, "capture_missed") \
  X(kDropTruncated, "drop_truncated", .is_drop = true, .is_damage = true) \
  X(kDropTooLong, "drop_too_long", .is_drop = true, .is_damage = true) \
  X(kDropBadIpHeader, "drop_bad_ip_header", .is_drop = true, .is_damage = true) \
  X(kDropBadUdpLength, "drop_bad_udp_length", .is_drop = true, .is_damage = true) \
  X(kDropBadChecksum, "drop_bad_checksum", .is_drop = true, .is_damage = true) \
  X(kDropRoceWithOptions, "drop_roce_with_ip_options", .is_drop = true, .is_damage = true) \
  X(kDropBadRoceVersion, "drop_bad_roce_version", .is_drop = true, .is_damage = true) \
  X(kDropUnknownOpcode, "drop_unknown_opcode", .is_drop = true, .is_damage = true) \
  X(kDropBadRoceLength, "drop_bad_roce_length", .is_drop = true, .is_damage = true) \
  X(kDropBadIcrc, "drop_bad_icrc", .is_drop = true, .is_damage = true) \
  X(kDropOtherMac, "drop_other_mac", .is_drop = true) \
  X(kDropOtherVlan, "drop_other_vlan", .is_drop = true) \
  X(kDropOtherAddress, "drop_other_address", .is_drop = true) \
  X(kDropUnclaimed, "drop_unclaimed", .is_drop = true) \
  X(kDropByRule, "drop_by_rule", .is_drop = true) \
  X(kDropByFault, "drop_by_fault", .is_drop = true) \
  X(kDropPortDown, "drop_port_down", .is_drop = true) \
  X(kDropUnknownQp, "drop_unknown_qp", .is_drop = true) \
  X(kDropWrongService, "drop_wrong_transport", .is_drop = true) \
  X(kDropQpNotReady, "drop_qp_not_ready", .is_drop = true) \
  X(kDropBadPkey, "drop_bad_pkey", .is_drop = true) \
  X(kDropBadQkey, "drop_bad_qkey", .is_drop = true) \
  X(kDropWrongPeer, "drop_wrong_peer", .is_drop = true) \
  X(kDropStaleResponse, "drop_stale_response", .is_drop = true) \
  X(kDropBrokenMessage, "drop_broken_uc_message", .is_drop = true) \
  X(kDropReceiveTooSmall, "drop_receive_too_small", .is_drop = true) \
  X(kDropBadMad, "drop_bad_mad", .is_drop = true) \
  X(kDropNoNeighbour, "drop_no_neighbour", .is_drop = true) \
  X(kDropHoldOverflow, "drop_hold_overflow", .is_drop = true) \
  X(kDropRxOverflow, "drop_rx_overflow", .is_drop = true) \
  X(kDropTxOverflow, "drop_tx_overflow", .is_drop = true)
// clang-format on

enum class Counter : uint8_t {
#define URNIC_COUNTER_ID(id, ...) id,
  URNIC_COUNTERS(URNIC_COUNTER_ID)
#undef URNIC_COUNTER_ID
};

inline constexpr std::array kCounterInfo = {
#define URNIC_COUNTER_INFO(id, ...) CounterInfo{.name = __VA_ARGS__},
    URNIC_COUNTERS(URNIC_COUNTER_INFO)
#undef URNIC_COUNTER_INFO
};

#undef URNIC_COUNTERS

inline constexpr auto kCounterNames = [] {
  std::array<std::string_view, kCounterInfo.size()> names{};
  for (size_t i = 0; i < names.size(); ++i) names[i] = kCounterInfo[i].name;
  return names;
}();

constexpr const CounterInfo& info_of(Counter counter) {
  return kCounterInfo[static_cast<size_t>(counter)];
}
constexpr std::string_view name_of(Counter counter) { return info_of(counter).name; }
constexpr bool is_drop(Counter counter) { return info_of(counter).is_drop; }
constexpr bool is_damage(Counter counter) { return info_of(counter).is_damage; }

/// One thread at a time adds to these, and any may read them with add_to().
struct Counters {
  std::array<uint64_t, kCounterNames.size()> values{};
  /// Cleared before a packet is handled, this tells a capture what became of it.
  std::optional<Counter> last_drop;

  void add(Counter counter, uint64_t amount = 1) {
    uint64_t& value = values[static_cast<size_t>(counter)];
    std::atomic_ref(value).store(value + amount, std::memory_order_relaxed);
    if (is_drop(counter)) last_drop = counter;
  }
  void add_to(Counters& sums) {
    for (size_t i = 0; i < values.size(); ++i) {
      sums.values[i] += std::atomic_ref(values[i]).load(std::memory_order_relaxed);
    }
  }
  uint64_t operator[](Counter counter) const { return values[static_cast<size_t>(counter)]; }
};

}  // namespace urnic::transport
