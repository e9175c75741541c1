// Priority flow control at one port, in both of its roles.
#pragma once

#include "fabric/packet.h"

namespace urnic::fabric {

/// The pauses that a switch's port asks of its peer.
class PauseSender {
 public:
  [[nodiscard]] bool is_pausing(unsigned priority) const {
    return (pausing_ & wire::set_of(priority)) != 0;
  }
  [[nodiscard]] bool is_pausing() const { return pausing_ != 0; }
  /// When the next pause frame should leave. It may be past.
  [[nodiscard]] Time frame_due() const { return frame_due_; }

  void pause(unsigned priority);
  void resume(unsigned priority);
  /// For when the link's rate has changed, and with it the length of a pause.
  void renew();
  /// The frame that brings the peer up to date. A pause is renewed when half of it has passed.
  PacketPointer make_frame(PacketPool& pool, const wire::MacAddress& source, Time now,
                           double rate_gbps);

 private:
  wire::PrioritySet pausing_ = 0;
  wire::PrioritySet to_resume_ = 0;
  Time frame_due_ = kNever;
};

/// The pauses that a port obeys.
class PauseReceiver {
 public:
  [[nodiscard]] wire::PrioritySet paused() const { return paused_; }
  [[nodiscard]] Time next_expiry() const { return next_expiry_; }
  /// How long it has had any priority paused, up to `now`.
  [[nodiscard]] Time time_paused(Time now) const {
    return time_paused_ + (paused_ != 0 ? now - counted_until_ : Time{});
  }

  /// Obeys the frame for the `lossless` priorities. True if it asks for a pause of any priority.
  bool handle_frame(wire::Bytes frame, wire::PrioritySet lossless, Time now, double rate_gbps);
  /// Ends the pauses that have run out.
  void expire(Time now);
  void resume_all(Time now);

 private:
  std::array<Time, wire::kPriorities> paused_until_{};
  wire::PrioritySet paused_ = 0;
  Time next_expiry_ = kNever;
  Time time_paused_{};
  Time counted_until_{};
};

}  // namespace urnic::fabric
