// A frame inside a fabric, with what its headers say. They are read once, as it enters.
#pragma once

#include <boost/intrusive/slist.hpp>
#include <memory>
#include <memory_resource>

#include "fabric/layout.h"

namespace urnic::fabric {

class PacketPool;

/// The frame's bytes follow it in memory.
struct Packet : boost::intrusive::slist_base_hook<
                    boost::intrusive::link_mode<boost::intrusive::normal_link>> {
  static constexpr NodeId kEveryNic = UINT32_MAX;
  static constexpr uint32_t kNoFlow = UINT32_MAX;

  [[nodiscard]] wire::MutableBytes bytes() {
    return {reinterpret_cast<uint8_t*>(this + 1), length};
  }
  [[nodiscard]] uint8_t priority_by(wire::Trust trust) const {
    return priorities[static_cast<size_t>(trust)];
  }
  /// With the preamble, the frame check sequence, the gap, and any padding.
  [[nodiscard]] uint32_t bytes_on_wire() const;

  /// Fills in the members that come from the headers, which must point into bytes().
  void describe(const wire::Headers& headers);
  /// Sets CE. Requires `is_ecn_capable`.
  void mark_congestion();
  /// Gives the frame its ICRC, if it lacks one.
  void finish();

  PacketPool* pool = nullptr;
  Time sent_at{};     ///< by its NIC
  Time arrives_at{};  ///< at the far end of the link that it is on
  NodeId source = 0;
  NodeId destination = kEveryNic;
  PortId ingress = 0;  ///< of the switch that holds it
  uint32_t flow = kNoFlow;
  uint32_t hash = 0;  ///< of its IP addresses and its ports
  uint16_t length = 0;
  uint16_t payload_bytes = 0;
  std::array<uint8_t, 2> priorities{};  ///< by wire::Trust
  uint8_t ip_offset = 0;
  bool is_ecn_capable = false;
  bool is_marked = false;
  bool is_pause = false;
  bool is_lost = false;  ///< it takes its time on its link, and does not arrive
  /// A switch changes only fields that the ICRC leaves out, so it can be written at any time.
  bool lacks_icrc = false;
};

/// Packets must be freed before their pool, or be left in a PacketQueue.
class PacketPool {
 public:
  struct Free {
    void operator()(Packet* packet) const { packet->pool->free(packet); }
  };
  using Pointer = std::unique_ptr<Packet, Free>;

  /// The caller writes its bytes.
  Pointer make(uint16_t length);
  Pointer copy(Packet& original);
  [[nodiscard]] size_t in_use() const { return in_use_; }

 private:
  void free(Packet* packet);

  std::pmr::unsynchronized_pool_resource memory_{{.largest_required_pool_block = 16 << 10}};
  size_t in_use_ = 0;
};

using PacketPointer = PacketPool::Pointer;

class PacketQueue {
 public:
  [[nodiscard]] bool empty() const { return packets_.empty(); }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] const Packet& front() const { return packets_.front(); }

  void push(PacketPointer packet) {
    bytes_ += packet->length;
    packets_.push_back(*packet.release());
  }
  /// Null if it is empty.
  PacketPointer pop() {
    if (empty()) return nullptr;
    PacketPointer packet(&packets_.front());
    packets_.pop_front();
    bytes_ -= packet->length;
    return packet;
  }

 private:
  boost::intrusive::slist<Packet, boost::intrusive::cache_last<true>,
                          boost::intrusive::constant_time_size<false>>
      packets_;
  uint64_t bytes_ = 0;
};

}  // namespace urnic::fabric
