// Where a fabric's bottleneck was, and whom it affected. docs/reference/report.md gives the rules.
#pragma once

#include <optional>
#include <vector>

#include "report/timeline.h"

namespace urnic::report {

struct PortUse {
  // The shares of the busy period in which it sent, and in which it was paused.
  double load = 0;
  double paused = 0;
  Time queued{};  ///< the steps in which it had a queue
  Time full{};    ///< those in which it hardly stopped sending
  Time sending_while_queued{};
  /// It had a queue although it was hard at work and seldom paused, so more arrived than its link
  /// could carry.
  bool is_congested = false;
  std::vector<FlowId> flows;  ///< those that left by it on any of their paths
};

struct Share {
  FlowId flow;
  double gbps;
};

struct Bottleneck {
  PortId port = 0;
  /// The steps in which the most flows used it at once. The load and the shares are of these.
  Steps window;
  double load = 0;
  std::vector<Share> shares;  ///< largest first
  /// The flows reached its switch in unequal numbers on different ports, and those were paused.
  bool is_divided_by_port = false;
};

/// A flow that was paused for the sake of a congested port that it does not use.
struct Victim {
  FlowId flow;
  PortId paused_port;
  double paused;  ///< the share of its time, from that port's first pause to its last
  double gbps;    ///< in that time
  std::optional<double> gbps_otherwise;
};

/// Two ports of one switch that lead equally directly to a destination.
struct UnevenPaths {
  PortId heavy;
  PortId light;
};

struct Analysis {
  Steps busy;
  std::vector<PortUse> ports;     ///< by PortId
  std::vector<double> flow_gbps;  ///< of payload, over the busy steps of each flow's life
  std::vector<PortId> congested;  ///< by the time that they sent while queued
  std::vector<PortId> paused;     ///< the longest paused first
  /// The first congested port, or else a port that was full without a queue.
  std::optional<Bottleneck> bottleneck;
  std::vector<Victim> victims;      ///< the slowest first
  std::vector<UnevenPaths> uneven;  ///< at most one for each switch, the busiest first
};

Analysis analyse(const Record& record);

}  // namespace urnic::report
