// Writes a fabric's History as its time passes. Ports are sampled at the end of each step, and
// flows as their packets arrive.
#pragma once

#include <unordered_map>

#include "fabric/port.h"
#include "fabric/routes.h"

namespace urnic::fabric {

class HistoryRecorder {
 public:
  /// Both must outlive it.
  HistoryRecorder(std::span<Port> ports, const Routes& routes);

  /// Must come before any event at `now`.
  void advance_to(Time now) {
    if (now >= step_end_) end_steps(now);
  }

  /// For a packet that its NIC has just queued. It puts the packet in its flow, if it has one.
  void note_entry(Packet& packet, const wire::RocePacket& roce, uint8_t priority, Time now);
  void note_arrival(const Packet& packet, Time now);
  void note_drop(const Packet& packet) {
    if (packet.flow != Packet::kNoFlow) ++history_.flows[packet.flow].dropped;
  }
  void note_fault(const FaultChange& change);

  /// With as much of the current step as has passed.
  [[nodiscard]] History history(Time now) const;

 private:
  /// What a flow's newest path was worked out from.
  struct Traced {
    uint32_t generation = 0;
    uint32_t hash = 0;
  };

  void end_steps(Time now);
  bool end_step();
  void double_step();
  [[nodiscard]] std::optional<PortSample> sample_of(PortId port, Time now) const;
  uint32_t flow_of(const Packet& packet, uint32_t qp, Time now);
  void trace_path(const Packet& packet);

  std::span<Port> ports_;
  const Routes& routes_;
  History history_;
  uint64_t step_ = 0;
  Time step_end_ = history_.step;
  std::vector<uint64_t> active_steps_;
  size_t samples_ = 0;
  std::vector<PortCounters> at_start_of_step_;       ///< by port
  std::unordered_map<uint64_t, uint32_t> flow_ids_;  ///< by source, destination and QP
  std::vector<Traced> traced_;                       ///< by flow
};

}  // namespace urnic::fabric
