// The performance management agent, which answers for a port's counters.
#pragma once

#include <functional>

#include "mad/agent.h"

namespace urnic::mad {

/// Totals since the port came up.
struct PortTotals {
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
  uint64_t sent_packets = 0;
  uint64_t received_packets = 0;
  uint64_t sent_multicast = 0;
  uint64_t received_multicast = 0;
  uint64_t receive_errors = 0;
  uint64_t send_discards = 0;
  uint64_t partition_errors = 0;
};

class PerformanceAgent {
 public:
  /// In the order of PortCountersExtended, then those that only PortCounters has.
  enum Index : uint8_t {
    kSentWords,
    kReceivedWords,
    kSentPackets,
    kReceivedPackets,
    kSentUnicast,
    kReceivedUnicast,
    kSentMulticast,
    kReceivedMulticast,
    kReceiveErrors,
    kSendDiscards,
    kPartitionErrors,
    kCount,
  };
  using Values = std::array<uint64_t, kCount>;

  PerformanceAgent(Agent& agent, std::function<PortTotals()> totals);

  /// The counts since each counter was last cleared.
  [[nodiscard]] Values values() const;

 private:
  void handle(const Received& request);

  Agent& agent_;
  std::function<PortTotals()> totals_;
  Values cleared_at_{};
  Hold service_;
};

}  // namespace urnic::mad
