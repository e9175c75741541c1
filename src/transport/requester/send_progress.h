// How far a requester has come through its send queue. Loss is repaired by going back to the oldest
// unacknowledged packet, so the next packet may lie before the newest that was ever sent:
//
//   head_psn     unacknowledged      next_psn()       horizon
//      |  acknowledged  |    in flight     |   to resend   |
#pragma once

#include "transport/queues/send_queue.h"
#include "wire/psn.h"

namespace urnic::transport {

struct SendProgress {
  [[nodiscard]] wire::Psn next_psn() const { return next_first_psn + next_packet; }
  [[nodiscard]] uint32_t in_flight() const { return next_psn().since(unacknowledged); }
  /// A QP in SQD finishes the entries that it has begun, and begins no other.
  [[nodiscard]] bool has_next_entry(SendQueue& queue, ibv_qp_state state) const {
    return queue.has(next.entry) && (state != IBV_QPS_SQD || next.entry != begun);
  }

  /// Moves on by that many PSNs within the next entry.
  void advance(uint32_t packets) {
    next_packet += packets;
    if (in_flight() > horizon.since(unacknowledged)) horizon = next_psn();
  }
  /// Moves to the entry after the next one, whose last packet has been passed.
  void step_over(const abi::ControlSegment& control) {
    next_first_psn = next_psn();
    next_packet = 0;
    next.step_over(control);
  }
  /// Moves over entries of one packet each, which were all new, to the entry at `end`.
  void pass_new_entries(SendQueue::Position end) {
    horizon = next_first_psn += end.entry - next.entry;
    next = end;
    begun = end.entry;
  }
  /// Makes the oldest unacknowledged packet the next one.
  void rewind(const SendQueue& queue) {
    next = queue.head();
    next_first_psn = head_psn;
    next_packet = unacknowledged.since(head_psn);
    reads_and_atomics = 0;
  }

  wire::Psn head_psn;  ///< the first PSN of the send queue's head
  wire::Psn unacknowledged;
  wire::Psn horizon;  ///< the PSN of the next new packet
  SendQueue::Position next;
  wire::Psn next_first_psn;       ///< the first PSN of the entry at `next`
  uint32_t next_packet = 0;       ///< within that entry
  uint32_t begun = 0;             ///< one past the newest entry that has ever been begun
  uint8_t reads_and_atomics = 0;  ///< that are in flight between the head and `next`
};

}  // namespace urnic::transport
