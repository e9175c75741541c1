// A device's link to the modelled fabric. The model keeps frames in memory of its own, which fits
// their length, so a deep queue holds no packet buffers.
#pragma once

#include "dataplane/fabric/fabric_clock.h"
#include "dataplane/links/link.h"
#include "fabric/network.h"

namespace urnic::dataplane {

class NicLink final : public Link {
 public:
  /// All three must outlive it.
  NicLink(fabric::Network& network, fabric::NodeId nic, const FabricClock& clock,
          const Mempool& pool);

  /// Moves what the model has delivered to the receive queue.
  void collect_arrivals();

  unsigned receive(unsigned /*lcore*/, std::span<rte_mbuf*> frames) override {
    return arrivals_.pop(frames);
  }
  unsigned send(unsigned lcore, std::span<rte_mbuf*> frames) override;
  [[nodiscard]] Time read_clock() const override { return clock_.to_nic_time(network_.now()); }
  /// Only a call by the holder of the control lock changes it.
  bool is_up() override { return network_.is_up(fabric::port_of_nic(nic_)); }
  uint64_t take_missed() override { return missed_.exchange(0); }

 private:
  fabric::Network& network_;
  fabric::NodeId nic_;
  const FabricClock& clock_;
  const Mempool& pool_;
  FrameQueue arrivals_;
  std::atomic<uint64_t> missed_ = 0;
};

}  // namespace urnic::dataplane
