// The devices' counters, as commands of DPDK's telemetry socket.
#pragma once

#include "dataplane/device.h"

namespace urnic::dataplane {

/// Answers /urnic/... for as long as it lives. A process has at most one.
class Telemetry {
 public:
  /// Both must outlive it. Throws abi::Error.
  Telemetry(std::span<const std::unique_ptr<Device>> devices, ControlThread& control);
  Telemetry(const Telemetry&) = delete;
  Telemetry& operator=(const Telemetry&) = delete;
  ~Telemetry();
};

}  // namespace urnic::dataplane
