// A port's eight queues, and the order in which they send. Priorities 7 and 6, which carry CNPs and
// network control, go first. The others share what is left equally by bytes.
#pragma once

#include <bit>

#include "fabric/packet.h"

namespace urnic::fabric {

class EgressQueues {
 public:
  /// The priorities that have frames.
  [[nodiscard]] wire::PrioritySet waiting() const { return waiting_; }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] uint64_t bytes(unsigned priority) const { return queues_[priority].bytes(); }

  void push(unsigned priority, PacketPointer packet) {
    waiting_ |= wire::set_of(priority);
    bytes_ += packet->length;
    queues_[priority].push(std::move(packet));
  }

  /// Which of `ready`, which must all have frames, is to send next.
  [[nodiscard]] unsigned choose(wire::PrioritySet ready) const {
    unsigned chosen = std::bit_width(ready) - 1;
    if (chosen >= kLowestStrict) return chosen;
    for (unsigned rest = ready; rest != 0; rest &= rest - 1) {
      const unsigned priority = std::countr_zero(rest);
      if (served_[priority] < served_[chosen]) chosen = priority;
    }
    return chosen;
  }

  PacketPointer pop(unsigned priority) {
    PacketPointer packet = queues_[priority].pop();
    bytes_ -= packet->length;
    if (queues_[priority].empty()) waiting_ &= ~wire::set_of(priority);
    if (priority < kLowestStrict) {
      // A queue that was idle or paused has saved up nothing.
      last_served_ = std::max(last_served_, served_[priority]);
      served_[priority] = last_served_ + packet->length;
    }
    return packet;
  }

 private:
  static constexpr unsigned kLowestStrict = 6;

  std::array<PacketQueue, wire::kPriorities> queues_;
  wire::PrioritySet waiting_ = 0;
  uint64_t bytes_ = 0;
  /// Start-time fair queueing: each queue's place on a count of bytes, and that of the last frame.
  std::array<uint64_t, kLowestStrict> served_{};
  uint64_t last_served_ = 0;
};

}  // namespace urnic::fabric
