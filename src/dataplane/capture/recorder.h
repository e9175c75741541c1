// One capture's buffers. Each lcore copies frames into its own and never waits. One other thread
// takes them out, in the order of their times.
#pragma once

#include <deque>
#include <functional>

#include "dataplane/lcore/frame_ring.h"
#include "dataplane/lcore/task.h"
#include "steering/rule.h"
#include "transport/diagnostics/counters.h"

namespace urnic::dataplane {

/// What fault rules did to a frame: the `mark` of each counter that they added to.
using Impairments = uint8_t;

class Recorder {
 public:
  struct Setup {
    steering::Rule filter;
    uint32_t snap_length;
    /// What came from a device of this daemon is left out if nothing happened to it, because it was
    /// recorded as it was sent.
    bool skips_echoes;
  };

  struct Note {
    Time time;
    uint16_t length;  ///< before it was cut to the snap length
    uint8_t interface;
    bool is_sent;
    Impairments impairments;
    std::optional<transport::Counter> drop;
  };

  Recorder(const Setup& setup, unsigned lcores);

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] bool wants(const steering::Key& key, bool is_sent) const {
    return (is_sent || !setup_.filter.flags.egress) && setup_.filter.match.admits(key);
  }
  /// For that lcore. False if there is no room.
  bool add(unsigned lcore, wire::Bytes frame, Note note);

  /// For the reader. Visits a bounded number of frames, each with its time in nanoseconds since
  /// 1970, and is false if there were none.
  bool take(const std::function<void(const Note&, uint64_t, wire::Bytes)>& visit);

 private:
  Setup setup_;
  std::deque<FrameRing<Note>> rings_;  ///< by lcore
  Time to_calendar_ = std::chrono::system_clock::now().time_since_epoch() - read_clock();
};

}  // namespace urnic::dataplane
