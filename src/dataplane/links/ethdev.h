// A DPDK Ethernet device with one queue each way, whatever its driver.
#pragma once

#include <memory>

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
  };

  /// Throws abi::Error, as do the constructor and open_dpdk_port().
  static Probed probe(const std::string& device_arguments);

  /// Takes over the port, and starts it.
  Ethdev(Probed port, const Mempool& pool, const Options& options);
  ~Ethdev() override;

  unsigned receive(std::span<rte_mbuf*> frames) final;
  unsigned send(std::span<rte_mbuf*> frames) final;

 private:
  uint16_t id_;
};

/// How many buffers a driver may hold in its rings.
inline constexpr unsigned kDriverBuffers = 6144;

/// A pool of `count` buffers, of a size that suits the driver of `settings.dpdk`.
Mempool::Size pool_size_for_driver(const config::DeviceSettings& settings, unsigned count);

/// Opens `settings.dpdk`, and fills in the MAC and MTU that were left to the driver.
/// `packet_rings_left` is for packet_ring_arguments().
std::unique_ptr<Link> open_dpdk_port(config::DeviceSettings& settings, const Mempool& pool,
                                     unsigned packet_rings_left);

}  // namespace urnic::dataplane
