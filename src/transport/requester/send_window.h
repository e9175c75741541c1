// The packets that all of an engine's reliable queue pairs together may have on the way to or from
// one peer. The limit halves on loss and grows back as packets get through. While the window is
// full, queue pairs wait in line, and each gets one turn when it comes to the front.
// It also holds what they know of the path: its round trip, and whether it has lost packets lately.
#pragma once

#include <optional>

#include "transport/engine/qp_list.h"
#include "transport/timeouts.h"

namespace urnic::transport {

class SendWindow {
 public:
  /// The last turn may overshoot by one READ, and all must fit a receive ring of 1,024 frames.
  static constexpr uint32_t kMaxPackets = 512;
  static constexpr uint32_t kMinPackets = 32;
  static constexpr uint32_t kPacketsPerQp = 128;
  /// For how long after a loss a late answer is taken as a sign of another.
  static constexpr Time kLossMemory = std::chrono::seconds(10);

  /// One queue pair's part in the window.
  class Share {
   public:
    explicit Share(QueuePair& qp) : place_in_line_(qp) {}

   private:
    friend SendWindow;

    QpList::Link place_in_line_;
    uint32_t packets_ = 0;
    uint64_t overtaken_at_ = 0;
  };

  /// On a modelled link, the window starts wide enough for any path, and only a loss makes it
  /// small.
  explicit SendWindow(bool has_modelled_link)
      : packets_per_qp_(has_modelled_link ? kMaxPacketsOnModelledLink : kPacketsPerQp),
        max_steps_((has_modelled_link ? kMaxPacketsOnModelledLink : kMaxPackets) *
                   kPacketsPerStep) {}

  /// The most packets that one QP may have unacknowledged before it sends a new one.
  [[nodiscard]] uint32_t packets_per_qp() const { return packets_per_qp_; }
  /// Whether the QP may take a turn now. If not, it is put in line and scheduled when it may.
  bool admit(Share& share) { return (line_.empty() && has_room()) || admit_from_line(share); }
  void leave_line(Share& share);
  /// Says how many packets the QP now has in flight. Must follow each turn that was admitted.
  void charge(Share& share, uint32_t packets);

  void note_delivery(uint32_t packets, Time now);
  void note_loss(Time now);
  void note_round_trip(Time sample);

  /// The QP starts to wait for an answer, behind what the others have in flight.
  void start_wait(Share& share) const {
    share.overtaken_at_ = departed_ + packets_ - share.packets_;
  }
  /// Whether the peer is still working through what was ahead of the QP.
  [[nodiscard]] bool is_queued(const Share& share, Time now) const {
    return departed_ <= share.overtaken_at_ && now - heard_at_ < answer_time();
  }
  /// Refuses on a path that has lost nothing lately, where an answer is only late. It also refuses
  /// while there is no round trip to go by, and before probes fill an absent peer's ring.
  bool admit_probe(Time now);
  /// An answer that takes longer than this was probably lost.
  [[nodiscard]] Time answer_time() const {
    return kAnswerMargin + 2 * round_trip_.value_or(Time{});
  }

 private:
  static constexpr Time kAnswerMargin = std::chrono::milliseconds(1);
  static constexpr uint32_t kMaxUnansweredProbes = 64;
  /// Well within the half of the PSNs that a responder takes for duplicates.
  static constexpr uint32_t kMaxPacketsOnModelledLink = 1 << 20;
  /// How many delivered packets widen the window by one.
  static constexpr uint32_t kPacketsPerStep = 16;

  [[nodiscard]] bool has_room() const { return packets_ * kPacketsPerStep < steps_; }
  bool admit_from_line(Share& share);
  void call_next();

  uint32_t packets_per_qp_;
  uint32_t max_steps_;
  QpList line_;
  uint32_t packets_ = 0;
  uint32_t steps_ = max_steps_;  ///< the limit, in fractions of a packet
  uint64_t departed_ = 0;        ///< all packets that have left the window
  uint64_t next_cut_ = 0;        ///< in terms of `departed_`
  uint32_t unanswered_probes_ = 0;
  Time heard_at_{};
  Time probes_end_at_{};
  std::optional<Time> round_trip_;
};

}  // namespace urnic::transport
