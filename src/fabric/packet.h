// A frame inside a fabric, with what its headers say. They are read once, as it enters.
#pragma once

#include <algorithm>
#include <boost/intrusive/slist.hpp>
#include <memory>
#include <memory_resource>

#include "fabric/layout.h"

namespace urnic::fabric {

class PacketPool;

/// Its bytes are apart from it, so that the packets of a queue lie close together in the cache.
struct alignas(64) Packet : boost::intrusive::slist_base_hook<
                                boost::intrusive::link_mode<boost::intrusive::normal_link>> {
  static constexpr uint16_t kEveryNic = UINT16_MAX;
  static constexpr uint16_t kNoFlow = UINT16_MAX;

  [[nodiscard]] wire::MutableBytes bytes() const { return {data, length}; }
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
  uint8_t* data = nullptr;
  Time sent_at{};     ///< by its NIC
  Time arrives_at{};  ///< at the far end of the link that it is on
  uint32_t hash = 0;  ///< of its IP addresses and its ports
  uint16_t source = 0;
  uint16_t destination = kEveryNic;
  uint16_t ingress = 0;  ///< the port of the switch that holds it
  uint16_t flow = kNoFlow;
  uint16_t length = 0;
  uint16_t payload_bytes = 0;
  std::array<uint8_t, 2> priorities{};  ///< by wire::Trust
  uint8_t ip_offset = 0;
  bool is_ecn_capable : 1 = false;
  bool is_marked : 1 = false;
  bool is_pause : 1 = false;
  bool is_lost : 1 = false;  ///< it takes its time on its link, and does not arrive
  /// A switch changes only fields that the ICRC leaves out, so it can be written at any time.
  bool lacks_icrc = false;
};
static_assert(sizeof(Packet) == 64, "it is to take one cache line");

/// Packets must be freed before their pool, or be left in a PacketQueue.
class PacketPool {
 public:
  struct Free {
    void operator()(Packet* packet) const { packet->pool->free(packet); }
  };
  using Pointer = std::unique_ptr<Packet, Free>;

  /// The caller writes its bytes.
  Pointer make(uint16_t length);
  Pointer copy(const Packet& original);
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

  /// No packet arrives later than this.
  void limit_arrivals(Time latest) {
    for (Packet& packet : packets_) packet.arrives_at = std::min(packet.arrives_at, latest);
  }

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
