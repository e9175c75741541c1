// DPDK's environment, and owners for the DPDK objects that the data plane makes in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "abi/error.h"
#include "config/settings.h"
#include "wire/bytes.h"

struct rte_mbuf;
struct rte_mempool;
struct rte_ring;

namespace urnic::dataplane {

/// DPDK can be started once in a process. It needs no privileges, and writes no file but for
/// telemetry. Its lcore 0 is the thread that starts it, and ours are numbered from 1.
class Eal {
 public:
  Eal(const config::Settings& settings, size_t memory_bytes);
  Eal(const Eal&) = delete;
  Eal& operator=(const Eal&) = delete;
  ~Eal();

 private:
  std::vector<std::string> arguments_;
};

/// An error that quotes DPDK's last complaint.
abi::Error dpdk_error(const std::string& what, int code);

/// Buffers that each hold one whole frame.
class Mempool {
 public:
  struct Size {
    unsigned count;
    uint16_t mtu;
    /// What a buffer needs beyond the MTU. This covers two VLAN tags, and the header that af_packet
    /// counts as part of the frame.
    uint16_t beyond_mtu = 96;
    /// A buffer's size is a multiple of this. af_packet needs 512.
    uint16_t granule = 512;

    [[nodiscard]] uint16_t frame_bytes() const;
    [[nodiscard]] size_t total_bytes() const;
  };

  /// Each lcore keeps up to one and a half times this many buffers to itself.
  static constexpr unsigned kCacheSize = 256;

  /// How many buffers are set aside for frames that fault rules hold back.
  static constexpr unsigned kHoldable = 2048;

  explicit Mempool(Size size);

  [[nodiscard]] rte_mempool* get() const { return pool_.get(); }
  [[nodiscard]] uint16_t frame_bytes() const { return size_.frame_bytes(); }
  [[nodiscard]] uint16_t largest_mtu() const { return size_.mtu; }
  [[nodiscard]] size_t total_bytes() const { return size_.total_bytes(); }
  [[nodiscard]] unsigned in_use() const;
  /// A frame made of the parts and padded to Ethernet's minimum. Null if there is no buffer, or
  /// they do not fit in one.
  [[nodiscard]] rte_mbuf* make_frame(std::initializer_list<wire::Bytes> parts) const;

  unsigned held = 0;  ///< of those that are set aside; for the first lcore

 private:
  Size size_;
  std::unique_ptr<rte_mempool, void (*)(rte_mempool*)> pool_;
};

wire::MutableBytes bytes_in(const rte_mbuf* frame);
/// The number of the queue pair that built a frame which is being sent, or 0.
uint32_t sender_of(const rte_mbuf* frame);
void set_sender(rte_mbuf* frame, uint32_t qp_number);

using Ring = std::unique_ptr<rte_ring, void (*)(rte_ring*)>;

/// `size` is a power of two, and one more than the ring holds.
Ring make_ring(unsigned size, unsigned flags, unsigned element_bytes = sizeof(void*));

}  // namespace urnic::dataplane
