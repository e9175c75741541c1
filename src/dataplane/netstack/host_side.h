// What the control thread's protocols know of their device.
#pragma once

#include <functional>

#include "mad/clock.h"
#include "transport/diagnostics/counters.h"
#include "transport/port.h"

namespace urnic::dataplane {

struct HostSide {
  transport::Port port;  ///< the master copy, from which each lcore has its own
  transport::Counters counters;
  mad::Clock& clock;
  /// Queues a copy of the frame for the device to send.
  std::function<void(wire::Bytes frame)> send;
};

}  // namespace urnic::dataplane
