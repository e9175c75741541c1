// The state of one port, and of the direction of its link in which it sends.
#pragma once

#include "fabric/egress_queues.h"
#include "fabric/flow_control.h"
#include "fabric/shared_buffer.h"
#include "fabric/status.h"

namespace urnic::fabric {

/// Puts frames on a link, one after the other. A frame can take less than a nanosecond, so the
/// fractions are carried over while frames follow each other without a gap.
class Transmitter {
 public:
  [[nodiscard]] Time free_at() const { return free_at_; }
  [[nodiscard]] Time time_busy(Time now) const { return busy_ - std::max(free_at_ - now, Time{}); }

  /// Requires that it is free.
  void send(uint32_t bytes_on_wire, double rate_gbps, Time now) {
    const double exact = 8.0 * bytes_on_wire / rate_gbps + (now == free_at_ ? fraction_ : 0.5);
    const Time whole(static_cast<Time::rep>(exact));
    fraction_ = exact - static_cast<double>(whole.count());
    free_at_ = now + whole;
    busy_ += whole;
  }
  /// Sends the rest of its frame in that share of the time. Zero breaks the frame off.
  void shorten(double share, Time now) {
    if (free_at_ <= now) return;
    const Time end = now + std::chrono::round<Time>((free_at_ - now) * share);
    busy_ -= free_at_ - end;
    free_at_ = end;
  }

 private:
  Time free_at_{};
  double fraction_ = 0.5;  ///< starting from a half rounds to the nearest nanosecond
  Time busy_{};
};

struct Port {
  /// As they stand at `now`, which may not be before the port's last event.
  [[nodiscard]] PortCounters counters_at(Time now) const {
    PortCounters result = counters;
    result.tx_busy_ns = transmitter.time_busy(now).count();
    result.paused_ns = pauses_in.time_paused(now).count();
    return result;
  }
  /// The priorities that have a frame which may leave.
  [[nodiscard]] wire::PrioritySet ready() const { return queues.waiting() & ~pauses_in.paused(); }

  // These never change.
  NodeId node = 0;
  const SwitchSettings* settings = nullptr;  ///< for a NIC's port, those of its switch

  // As faults have left the link.
  bool is_up = true;
  LinkSettings link;
  double loss = 0;

  bool is_watched = false;
  EgressQueues queues;
  Transmitter transmitter;
  PacketQueue on_link;
  PauseSender pauses_out;
  PauseReceiver pauses_in;
  std::array<SharedBuffer::Ingress, wire::kPriorities> buffered{};

  PortCounters counters;  ///< without the two times, which counters_at() adds
  std::array<uint64_t, wire::kPriorities> sent_by_priority{};
  uint64_t peak_queue_bytes = 0;
  uint64_t peak_queue_bytes_in_step = 0;  ///< the history's
};

}  // namespace urnic::fabric
