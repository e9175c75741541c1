// A DPDK Ethernet device. Each lcore has a receive queue and a transmit queue of its own, as far as
// the driver has queues and can spread frames over them. The lcores that have none take turns at
// the others' transmit queues, and get their frames by hand-over.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "abi/work_queue.h"

#include "config/settings.h"
#include "dataplane/links/link.h"

namespace urnic::dataplane {

class Ethdev : public Link {
 public:
  /// A port that has been probed.
  struct Probed {
    uint16_t id;
    std::vector<int> wake_fds;
  };

  struct Options {
    uint16_t mtu = 0;  ///< zero leaves the driver's
    bool promiscuous = false;
    LinkUsers users;
  };

  /// Throws abi::Error, as do the constructor and open_dpdk_port().
  static Probed probe(const std::string& device_arguments);

  /// Takes over the port, and starts it.
  Ethdev(Probed port, const Mempool& pool, const Options& options);
  ~Ethdev() override;

  unsigned receive(unsigned lcore, std::span<rte_mbuf*> frames) final;
  unsigned send(unsigned lcore, std::span<rte_mbuf*> frames) final;

 private:
  struct alignas(abi::kBlockBytes) TransmitQueue {
    std::atomic_flag is_in_use;
  };

  [[nodiscard]] uint16_t queue_of(unsigned lcore) const;

  uint16_t id_;
  LinkUsers users_;
  std::deque<TransmitQueue> transmit_queues_;
};

/// A pool of `count` buffers and of those that the driver of `settings.dpdk` may hold in its rings,
/// of a size that suits the driver.
Mempool::Size pool_size_for_driver(const config::DeviceSettings& settings, unsigned count,
                                   unsigned lcores);

/// Opens `settings.dpdk`, and fills in the MAC and MTU that were left to the driver.
/// `packet_rings_left` is for packet_ring_arguments().
std::unique_ptr<Link> open_dpdk_port(config::DeviceSettings& settings, const Mempool& pool,
                                     LinkUsers users, unsigned packet_rings_left);

}  // namespace urnic::dataplane
