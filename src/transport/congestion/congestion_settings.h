// What an operator can choose about congestion control.
#pragma once

#include <cstdint>

namespace urnic::transport {

struct CongestionSettings {
  /// With kOff, the ECN bits are left to programs, and CNPs are neither sent nor obeyed.
  enum class Algorithm : uint8_t { kOff, kDcqcn };

  Algorithm algorithm = Algorithm::kDcqcn;
  /// A queue pair that has recovered to this rate is no longer paced. Below 10, it also slows
  /// the control loop to suit the line.
  double line_rate_gbps = 25;
  /// No queue pair is slowed below this.
  double min_rate_gbps = 0.01;
  /// The least time between two CNPs for one queue pair.
  uint32_t cnp_interval_us = 50;
  uint8_t cnp_dscp = 48;
};

}  // namespace urnic::transport
