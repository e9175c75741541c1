// This layer works out what happened on a fabric, from a copy of its history. It has no I/O. The
// order of calls is coarsen(), analyse() and then find_words().
#pragma once

#include <algorithm>
#include <vector>

#include "fabric/status.h"

namespace urnic::report {

using fabric::NodeId;
using fabric::PortId;
using fabric::Time;

/// An index into History::flows.
using FlowId = size_t;

/// What the NICs did about losses and marks, summed over them all.
struct NicReactions {
  uint64_t naks = 0;  ///< those that made a requester go back
  uint64_t timeouts = 0;
  uint64_t probes = 0;
  uint64_t resent = 0;     ///< request packets
  uint64_t given_up = 0;   ///< QPs that ran out of retries
  uint64_t discarded = 0;  ///< request packets that came after a gap, or came again
  uint64_t cnps_handled = 0;
  uint64_t cnps_ignored = 0;
};

/// The fabric time and the wall time in which the fabric carried frames.
struct Pace {
  Time fabric{};
  Time wall{};

  [[nodiscard]] double slowdown() const {
    return fabric > Time{} ? std::max(1.0, 1.0 * wall.count() / fabric.count()) : 1;
  }
  /// By more than a fifth.
  [[nodiscard]] bool is_slowed() const { return slowdown() > 1.2; }
};

struct Record {
  const fabric::Layout& layout;
  fabric::Status status;
  fabric::History history;
  Pace pace;
  NicReactions nics;
};

}  // namespace urnic::report
