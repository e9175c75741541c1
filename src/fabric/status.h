// Copies of a fabric's state and of its past, for those who report on it. All times are fabric time
// since its start, unless they say otherwise.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "fabric/fault.h"
#include "fabric/layout.h"
#include "fabric/port_counters.h"

namespace urnic::fabric {

struct PortStatus {
  bool is_up = true;
  LinkSettings link;  ///< as faults have left it
  PortCounters counters;
  /// What waits to leave by the port, and what has left, for each priority.
  std::array<uint64_t, wire::kPriorities> queue_bytes{};
  std::array<uint64_t, wire::kPriorities> tx_packets{};
  uint64_t peak_queue_bytes = 0;  ///< of all priorities together
  wire::PrioritySet paused = 0;   ///< by its peer, at this moment
};

struct Status {
  Time now{};
  std::vector<PortStatus> ports;   ///< by PortId
  std::vector<Fault> link_faults;  ///< by link_of()
  std::vector<Fault> node_faults;  ///< by NodeId; a NIC's is always empty
};

/// What happened at a port in one step of time.
struct PortSample {
  uint64_t step = 0;  ///< it starts at `step` times History::step
  uint64_t tx_bytes = 0;
  uint64_t tx_busy_ns = 0;
  uint64_t peak_queue_bytes = 0;
  uint64_t ecn_marked = 0;
  uint64_t tx_pause_frames = 0;
  uint64_t paused_ns = 0;
  uint64_t drops = 0;
};

struct FlowSample {
  uint64_t step = 0;
  uint64_t bytes = 0;  ///< of payload that arrived
};

/// The RoCE packets that one NIC sends to one QP of another, apart from ACKs, CNPs, MADs and
/// multicast. A READ's data is in the flow of its responses.
struct Flow {
  NodeId source = 0;
  NodeId destination = 0;
  /// Nothing for the sum of the pair's flows that began after History::kMaxFlows others.
  std::optional<uint32_t> qp;
  uint8_t priority = 0;
  // Of what arrived. A packet that was sent twice counts twice.
  uint64_t packets = 0;
  uint64_t bytes = 0;  ///< of payload
  uint64_t ecn_marked = 0;
  uint64_t dropped = 0;  ///< in the fabric
  Time first_sent{};
  Time last_arrived{};
  // From the moment that a packet's first bit leaves the source until its last has arrived.
  Time min_latency = kNever;
  Time max_latency{};
  Time total_latency{};
  /// The ports by which it leaves each node, for each path that it has taken, oldest first.
  std::vector<std::vector<PortId>> paths;
  std::vector<FlowSample> samples;
};

struct FaultChange {
  Time time{};
  bool is_switch = false;
  uint32_t subject = 0;  ///< a NodeId, or else a link
  Fault fault;
};

/// Time is divided into steps of one length. A series has a sample only for the steps in which
/// something happened, in order. The length doubles when kStepsToDouble steps have samples, and
/// there are kSamplesToDouble in all. So a job's many lone messages do not blur its short bursts.
struct History {
  static constexpr size_t kStepsToDouble = 1024;
  static constexpr size_t kSamplesToDouble = 200'000;
  static constexpr size_t kMaxFlows = 1024;
  static constexpr size_t kMaxPaths = 8;            ///< of one flow; the newest are kept
  static constexpr size_t kMaxFaultChanges = 1024;  ///< likewise

  Time step = std::chrono::microseconds(10);
  std::vector<std::vector<PortSample>> ports;  ///< by PortId
  std::vector<Flow> flows;
  std::vector<FaultChange> faults;
};

}  // namespace urnic::fabric
