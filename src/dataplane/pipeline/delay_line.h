// Frames on their way one way, that fault rules have held back.
#pragma once

#include <vector>

#include "dataplane/pipeline/lane_state.h"

namespace urnic::dataplane {

class DelayLine {
 public:
  /// The longest that a frame waits for others to overtake it.
  static constexpr Time kReorderPatience = std::chrono::milliseconds(1);

  explicit DelayLine(Mempool& pool) : pool_(pool) {}
  DelayLine(const DelayLine&) = delete;
  DelayLine& operator=(const DelayLine&) = delete;
  ~DelayLine();

  /// Holds it until `due`, or until `overtakers` others have passed if that is not zero. False if
  /// the pool can spare no more.
  bool hold(const Frame& frame, Time due, unsigned overtakers);
  /// Tells it that a frame has gone by.
  void note_passing();
  std::optional<Frame> take_due(Time now);
  [[nodiscard]] bool empty() const { return held_.empty(); }
  [[nodiscard]] Time next_deadline() const {
    return empty() ? transport::kNever : held_.front().due;
  }

 private:
  struct Held {
    Time due;
    uint64_t serial;
    unsigned overtakers;
    Frame frame;

    /// A heap puts its greatest first.
    bool operator<(const Held& other) const {
      return std::tie(due, serial) > std::tie(other.due, other.serial);
    }
  };

  Mempool& pool_;
  std::vector<Held> held_;
  uint64_t last_serial_ = 0;
  size_t awaiting_overtakers_ = 0;
};

}  // namespace urnic::dataplane
