// The captures that are watching one lcore's share of one device, or one port of a fabric.
#pragma once

#include <vector>

#include "dataplane/capture/recorder.h"

namespace urnic::dataplane {

class Captures {
 public:
  static constexpr size_t kMaxAtOnce = 8;

  Captures(transport::Counters& counters, unsigned lcore, std::function<Time()> clock)
      : counters_(counters), lcore_(lcore), clock_(std::move(clock)) {}

  [[nodiscard]] size_t size() const { return watchers_.size(); }
  [[nodiscard]] bool empty() const { return watchers_.empty(); }
  /// `interface` is the device's number in that capture.
  void attach(Recorder& recorder, uint8_t interface) {
    watchers_.push_back({&recorder, interface});
  }
  /// Returns how many frames it missed.
  uint64_t detach(Recorder& recorder);

  /// `is_echo` says that the frame was received from a device of this daemon.
  void record(const wire::Packet& packet, Recorder::Note note, bool is_echo = false);

 private:
  struct Watcher {
    Recorder* recorder;
    uint8_t interface;
    uint64_t missed = 0;
  };

  transport::Counters& counters_;
  unsigned lcore_;
  std::function<Time()> clock_;
  std::vector<Watcher> watchers_;
};

}  // namespace urnic::dataplane
