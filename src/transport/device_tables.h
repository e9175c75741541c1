// What all the engines of one device share. One thread at a time changes it, and an engine writes
// to it only to take a forced status or to count the frames that a hold keeps.
#pragma once

#include <array>
#include <atomic>
#include <functional>

#include "transport/diagnostics/incident.h"
#include "transport/memory/memory_keys.h"
#include "transport/number_table.h"

namespace urnic::transport {

class QueuePair;
class ReceiveQueue;

struct DeviceTables {
  struct Setup {
    unsigned engines = 1;
    uint32_t first_qp_number = NumberTable<QueuePair>::kLowest;
    KeyTable::RandomSource random_key;
  };

  /// The status that the device's next successful completion is to have instead.
  struct alignas(uint64_t) ForcedStatus {
    ibv_wc_status status;  ///< IBV_WC_SUCCESS to force none
    wire::Qpn qp;          ///< zero for any
  };

  explicit DeviceTables(Setup setup)
      : keys(std::move(setup.random_key)),
        qps(setup.first_qp_number, setup.engines),
        xrc_srqs(setup.first_qp_number, setup.engines) {}

  /// For a queue pair that is being destroyed. The device remembers the last few that had a peer.
  void note_departure(const QpSketch& qp) {
    if (qp.state < IBV_QPS_RTR || qp.peer_number == wire::Qpn{}) return;
    departed.at(departures++ % departed.size()) = qp;
  }

  void take_retired(Retired& taken) {
    keys.take_retired(taken);
    qps.take_retired(taken);
    xrc_srqs.take_retired(taken);
  }

  KeyTable keys;
  NumberTable<QueuePair> qps;
  NumberTable<ReceiveQueue> xrc_srqs;
  // Each of these has a cache line of its own, since one is read for every burst.
  alignas(abi::kBlockBytes) std::atomic<ForcedStatus> forced_status;
  alignas(abi::kBlockBytes) std::atomic<size_t> kept_bytes = 0;  ///< by all of its MemoryHolds
  std::array<QpSketch, 256> departed{};
  size_t departures = 0;
};

}  // namespace urnic::transport
