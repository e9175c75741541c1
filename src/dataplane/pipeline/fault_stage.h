// What fault rules do to a lane's frames in one direction. Only a device that has such rules sends
// its frames through here.
#pragma once

#include <vector>

#include "dataplane/pipeline/delay_line.h"
#include "dataplane/pipeline/lane_state.h"

namespace urnic::dataplane {

class FaultStage {
 public:
  FaultStage(LaneState& lane, bool is_sent)
      : lane_(lane), is_sent_(is_sent), delayed_(lane.wiring.pool) {}

  /// Takes the frame, and adds to `passed` the frames that go on now.
  void apply(const steering::FaultRules& rules, Frame frame, std::vector<Frame>& passed);
  /// Adds to `passed` up to a burst of the frames that were held back and are due.
  void release_due(std::vector<Frame>& passed);
  [[nodiscard]] bool holds_frames() const { return !delayed_.empty(); }
  [[nodiscard]] Time next_deadline() const { return delayed_.next_deadline(); }

 private:
  using Outcome = steering::FaultRules::Outcome;

  [[nodiscard]] std::optional<steering::FaultRules::Place> place_of(
      const Frame& frame, const wire::Headers& headers) const;
  [[nodiscard]] rte_mbuf* copy_of(const Frame& frame) const;
  void note(Frame& frame, transport::Counter impairment);
  void damage(Frame& frame, const Outcome& outcome);
  void delay_or_pass(Frame frame, const Outcome& outcome, std::vector<Frame>& passed);

  LaneState& lane_;
  bool is_sent_;
  DelayLine delayed_;
};

}  // namespace urnic::dataplane
