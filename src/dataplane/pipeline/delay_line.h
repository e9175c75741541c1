// Frames on their way one way, that fault rules have held back.
#pragma once

#include <vector>

#include "dataplane/capture/recorder.h"
#include "dataplane/dpdk/eal.h"
#include "transport/timeouts.h"

namespace urnic::dataplane {

/// A frame, and what has befallen it.
struct Traveller {
  rte_mbuf* frame;
  Scars scars = 0;
  /// Sent, it comes back if it is multicast. Received, it was sent by a device of this daemon.
  bool is_local = false;
  uint32_t sender = 0;  ///< the QP of this device that sent it, if it was looped back
};

class DelayLine {
 public:
  using Time = transport::Time;

  /// The longest that a frame waits for others to overtake it.
  static constexpr Time kReorderPatience = std::chrono::milliseconds(1);

  explicit DelayLine(Mempool& pool) : pool_(pool) {}
  DelayLine(const DelayLine&) = delete;
  DelayLine& operator=(const DelayLine&) = delete;
  ~DelayLine();

  /// Holds it until `due`, or until `overtakers` others have passed if that is not zero. False if
  /// the pool can spare no more.
  bool hold(const Traveller& traveller, Time due, unsigned overtakers);
  /// Tells it that a frame has gone by.
  void note_passing();
  std::optional<Traveller> take_due(Time now);
  [[nodiscard]] bool empty() const { return held_.empty(); }
  [[nodiscard]] Time next_deadline() const {
    return empty() ? transport::kNever : held_.front().due;
  }

 private:
  struct Held {
    Time due;
    uint64_t serial;
    unsigned overtakers;
    Traveller traveller;

    /// A heap puts its greatest first.
    bool operator<(const Held& other) const {
      return std::tie(due, serial) > std::tie(other.due, other.serial);
    }
  };

  Mempool& pool_;
  std::vector<Held> held_ = [] {
    std::vector<Held> room;
    room.reserve(Mempool::kHoldable);
    return room;
  }();
  uint64_t last_serial_ = 0;
  size_t awaiting_overtakers_ = 0;
};

}  // namespace urnic::dataplane
