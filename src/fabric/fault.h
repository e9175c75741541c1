// What has been done to a link, or to a switch and so to all of its links.
#pragma once

#include <optional>

#include "fabric/topology.h"

namespace urnic::fabric {

/// A link has its own fault and those of the switches at its ends. It takes the lowest rate, the
/// sum of the delays, and each chance of loss.
struct Fault {
  bool is_down = false;
  std::optional<double> rate_gbps;  ///< it never makes a link faster
  Time added_delay{};
  double loss = 0;  ///< the chance for each frame, in each direction. Pause frames are never lost

  friend bool operator==(const Fault&, const Fault&) = default;
};

}  // namespace urnic::fabric
