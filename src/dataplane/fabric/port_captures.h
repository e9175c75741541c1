// The captures that are watching the ports of the modelled fabric.
#pragma once

#include <map>

#include "dataplane/capture/captures.h"
#include "fabric/network.h"

namespace urnic::dataplane {

class PortCaptures final : public fabric::PortWatcher {
 public:
  /// `clock` gives the frames their times.
  explicit PortCaptures(std::function<Time()> clock) : clock_(std::move(clock)) {}

  void attach(fabric::PortId port, Recorder& recorder, uint8_t interface);
  /// Returns how many frames it missed.
  uint64_t detach(fabric::PortId port, Recorder& recorder);
  [[nodiscard]] size_t count(fabric::PortId port) const;

  void handle_frame(fabric::PortId port, fabric::Packet& packet, bool is_sent,
                    fabric::PortCounter drop) override;

 private:
  std::function<Time()> clock_;
  transport::Counters counters_;  ///< a port shows none of these
  std::map<fabric::PortId, Captures> by_port_;
};

}  // namespace urnic::dataplane
