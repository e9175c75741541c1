// Packet buffers, and what the data plane notes in each.
#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>

#include "wire/address.h"
#include "wire/bytes.h"

struct rte_mbuf;
struct rte_mempool;

namespace urnic::dataplane {

/// The most frames handled at a time.
inline constexpr uint16_t kBurst = 64;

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

  /// Counts a frame among those that are set aside. False if they are all in use.
  bool take_holdable();
  void return_holdable() { --held_; }

 private:
  Size size_;
  std::unique_ptr<rte_mempool, void (*)(rte_mempool*)> pool_;
  std::atomic<unsigned> held_ = 0;
};

wire::MutableBytes bytes_in(const rte_mbuf* frame);
/// Requires an Ethernet header.
const wire::MacAddress& destination_of(const rte_mbuf* frame);
void free_frames(std::span<rte_mbuf*> frames);

/// Where a frame comes from. It is a dynamic field of the buffer.
struct FrameSource {
  /// Tells the raw packet QPs of one device context from those of another. Null for other frames.
  const void* raw_context = nullptr;
  // What an unfinished frame lacks. links/unfinished_frame.h has the rules.
  const uint8_t* lent_payload = nullptr;
  bool lacks_icrc = false;
  bool wants_checksums = false;  ///< its checksums are still to be worked out
  uint32_t qp_number = 0;        ///< zero if no queue pair built it
};

/// A frame from a real port has an empty one.
FrameSource& source_of(rte_mbuf* frame);

}  // namespace urnic::dataplane
