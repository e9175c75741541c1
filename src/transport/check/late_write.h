// The front of a peer's WRITE, which a responder keeps back under `--check=timing` if the region
// has IBV_ACCESS_RELAXED_ORDERING. A program that polls on the message's last byte then finds the
// first ones stale. responder/checked_access.cpp says when they land.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <boost/intrusive/list.hpp>

#include "transport/timeouts.h"

namespace urnic::transport {

class ContextCheck;
class QueuePair;

/// It is in its engine's list while it has bytes.
struct LateWrite
    : boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
  using List = boost::intrusive::list<LateWrite, boost::intrusive::constant_time_size<false>>;

  /// So many bytes at a message's end are never kept back.
  static constexpr uint32_t kPolledBytes = 8;
  /// The ACK waits too, so this must stay below any requester's timeout.
  static constexpr Time kFirstDelay = std::chrono::milliseconds(3);
  static_assert(kFirstDelay < ack_timeout(kShortestAckTimeoutCode));
  static constexpr Time kShortestDelay = std::chrono::microseconds(100);
  /// The delay halves each time that so many have run out, so that a long run of WRITEs, of which
  /// each awaits the completion of the one before, ends in reasonable time.
  static constexpr uint32_t kDelaysPerHalving = 32;

  explicit LateWrite(QueuePair& qp) : qp(qp) {}

  void note_full_delay() {
    if (++full_delays % kDelaysPerHalving == 0) delay = std::max(delay / 2, kShortestDelay);
  }

  QueuePair& qp;
  Time delay = kFirstDelay;
  uint32_t full_delays = 0;

  /// By the region's own key, which outlasts that of a window.
  ibv_sge destination{};
  uint32_t srq_number = 0;
  const ContextCheck* region_check = nullptr;  ///< only to be compared
  bool is_through_window = false;
  bool is_whole = false;  ///< the rest of the message has been placed
  bool wants_ack = false;
  Time due = kNever;
  std::array<uint8_t, 4096> bytes{};  ///< for the largest MTU
};

}  // namespace urnic::transport
