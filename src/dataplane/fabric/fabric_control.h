// What the control plane can ask of the daemon's modelled fabric.
#pragma once

#include "dataplane/capture/recorder.h"
#include "fabric/status.h"

namespace urnic::dataplane {

/// How fabric time has kept up with the wall clock since the fabric's start.
struct FabricPace {
  Time wall{};
  // The parts of fabric time and of wall time in which the fabric carried frames. Their ratio is
  // how much it was slowed.
  Time busy_fabric{};
  Time busy_wall{};
};

class FabricControl {
 public:
  virtual ~FabricControl() = default;

  // Any thread may use these.
  [[nodiscard]] virtual const fabric::Layout& layout() const = 0;
  /// The clock of the NICs, and of their completions and captures. It starts level with
  /// CLOCK_MONOTONIC, and falls behind that while fabric time is slowed.
  [[nodiscard]] virtual Time nic_clock() const = 0;

  // The rest is for the holder of the control lock. Each is a call to the fabric's lcore.
  virtual fabric::Status status() = 0;
  virtual fabric::History history() = 0;
  virtual FabricPace pace() = 0;
  /// These replace the earlier fault. Routes move at once, and a device whose link goes down or
  /// comes up raises its event.
  virtual void set_link_fault(size_t link, const fabric::Fault& fault) = 0;
  virtual void set_switch_fault(fabric::NodeId node, const fabric::Fault& fault) = 0;
  /// Records what the port sends, receives and drops, pause frames too. `interface` is the port's
  /// number in that capture. A port takes Captures::kMaxAtOnce of them.
  virtual void attach_capture(fabric::PortId port, Recorder& recorder, uint8_t interface) = 0;
  /// Returns how many frames it missed.
  virtual uint64_t detach_capture(fabric::PortId port, Recorder& recorder) = 0;
  [[nodiscard]] virtual size_t capture_count(fabric::PortId port) const = 0;
};

}  // namespace urnic::dataplane
