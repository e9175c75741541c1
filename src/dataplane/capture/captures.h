// The captures that are watching one device.
#pragma once

#include <vector>

#include "dataplane/capture/recorder.h"

namespace urnic::dataplane {

class Captures {
 public:
  static constexpr size_t kMaxAtOnce = 8;

  explicit Captures(transport::Counters& counters) : counters_(counters) {}

  [[nodiscard]] size_t size() const { return watchers_.size(); }
  [[nodiscard]] bool empty() const { return watchers_.empty(); }
  /// `interface` is the device's number in that capture.
  void attach(Recorder& recorder, uint8_t interface) {
    watchers_.push_back({&recorder, interface});
  }
  /// Returns how many frames it missed.
  uint64_t detach(Recorder& recorder);

  void record(const wire::Packet& packet, const Recorder::Note& note);
  /// For a received frame, before and after it is handled. It then comes ahead of any reply.
  void begin_arrival(const wire::Packet& packet, Scars scars, bool is_echo);
  void end_arrival(const wire::Packet& packet, std::optional<transport::Counter> drop);
  void publish() const;

 private:
  struct Watcher {
    Recorder* recorder;
    uint8_t interface;
    uint64_t missed = 0;
    Recorder::Note* arrival = nullptr;
    bool skipped_arrival = false;
  };

  Recorder::Note* add(Watcher& watcher, const wire::Packet& packet, Recorder::Note note);

  transport::Counters& counters_;
  std::vector<Watcher> watchers_;
};

}  // namespace urnic::dataplane
