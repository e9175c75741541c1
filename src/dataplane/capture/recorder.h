// One capture's buffer. The first lcore copies frames in and never waits; one other thread takes
// them out.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "steering/rule.h"
#include "transport/diagnostics/counters.h"

namespace urnic::dataplane {

/// What fault rules did to a frame: a bit for each counter from kFaultDelayed on.
using Scars = uint8_t;

constexpr Scars scar_for(transport::Counter fault) {
  return 1U << (static_cast<unsigned>(fault) -
                static_cast<unsigned>(transport::Counter::kFaultDelayed));
}

class Recorder {
 public:
  static constexpr size_t kBytes = size_t{64} << 20;

  struct Setup {
    steering::Rule filter;
    uint32_t snap_length;
    /// What came from a device of this daemon is left out if nothing befell it, because it was
    /// recorded as it was sent.
    bool skips_echoes;
  };

  struct Note {
    uint8_t interface;
    bool is_sent;
    Scars scars;
    std::optional<transport::Counter> drop;
  };

  struct Record {
    uint64_t nanoseconds;  ///< since 1970
    uint16_t length;
    uint16_t captured;
    Note note;
  };

  explicit Recorder(const Setup& setup) : setup_(setup), bytes_(new uint8_t[kBytes]) {}

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] bool wants(const steering::Key& key, bool is_sent) const {
    return (is_sent || !setup_.filter.flags.egress) && setup_.filter.match.admits(key);
  }
  /// The note can still be changed until publish(). Null if there is no room.
  Note* add(wire::Bytes frame, const Note& note);
  void publish() { published_.store(added_, std::memory_order_release); }

  /// For the reader. Visits a bounded number of records, and is false if there were none.
  bool take(const std::function<void(const Record&, wire::Bytes)>& visit);

 private:
  /// A record never wraps. The next one starts again from the front if the largest would not fit.
  static size_t after(size_t position, size_t captured);

  Setup setup_;
  std::unique_ptr<uint8_t[]> bytes_;
  size_t added_ = 0;
  std::atomic<size_t> published_ = 0;
  std::atomic<size_t> taken_ = 0;
};

}  // namespace urnic::dataplane
