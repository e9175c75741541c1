// Decides when a reliable requester takes its packets for lost, and how much it may have in flight.
// A NAK makes it go back at once. While no answer comes at all, three things happen in turn:
//
//   1. Loss probes, at doubling intervals from a little more than a round trip, if the path has
//      lost packets lately. They are duplicates that draw an answer from any responder, and spend
//      no retry.
//   2. The QP is taken for stalled, and gives up its part of the shared window.
//   3. The ACK timeout, which spends a retry.
#pragma once

#include <memory>
#include <optional>

#include "transport/requester/send_progress.h"
#include "transport/requester/send_window.h"

namespace urnic::transport {

class LossRecovery {
 public:
  /// The window of a stalled QP, which is outside the shared one.
  static constexpr uint32_t kStalledPackets = 8;

  /// An unreliable requester is always in the first mode.
  enum class Mode : uint8_t {
    kNormal,
    /// It passes over what is in flight again, and is back to normal at the end of that. Of SENDs
    /// and WRITEs it resends only the oldest packet and the newest. The oldest repairs a lost ACK
    /// or NAK, and the newest draws a NAK for any gap.
    kProbing,
    kStalled,  ///< until the peer answers, it sends only a few packets at a time
    kRnrWait,  ///< it sends nothing until the delay of an RNR NAK has passed
  };

  LossRecovery(QueuePair& qp, SendProgress& progress) : qp_(qp), progress_(progress), share_(qp) {}

  /// Starts with nothing in flight, and with all its retries.
  void start();

  // The window that it shares with the other QPs that have the same peer.

  /// Moves to that window, or to none.
  void join_window(std::shared_ptr<SendWindow> window);
  [[nodiscard]] bool has_window() const { return window_ != nullptr; }
  /// Gives up its part of the window, and its place in the window's line.
  void release_window();

  // What the send loop may do.

  [[nodiscard]] Mode mode() const { return mode_; }
  /// False if the QP must wait in line for the shared window. Otherwise end_turn() must follow.
  bool begin_turn(bool wants_to_send);
  void end_turn() { charge_window(); }
  /// The most packets that may be unacknowledged before a new one is sent.
  [[nodiscard]] uint32_t max_in_flight() const {
    return mode_ == Mode::kStalled ? kStalledPackets : window_packets_;
  }
  /// New packets may not ride on a probe's turn, which the shared window did not grant.
  [[nodiscard]] bool is_at_end_of_probe() const {
    return mode_ == Mode::kProbing && progress_.next_psn() == probe_end_;
  }
  /// Whether a probe passes over the next packet of a SEND or WRITE without sending it.
  [[nodiscard]] bool skips_next_packet() const {
    return mode_ == Mode::kProbing && progress_.in_flight() != 0 &&
           progress_.next_psn() + 1 != probe_end_;
  }

  // What has happened.

  [[nodiscard]] bool awaits_answer() const {
    return progress_.in_flight() != 0 || mode_ == Mode::kProbing;
  }
  /// The packet at the horizon is leaving.
  void note_new_packet();
  /// Starts the timers anew, if the QP awaits an answer.
  void restart_timers();
  /// That many more packets have been acknowledged. Requires a window.
  void note_progress(uint32_t packets);
  /// A response shows that the oldest unacknowledged packet, or its answer, was lost.
  void handle_gap(Counter reason);
  void handle_rnr_nak(uint8_t timer_code);
  void handle_timeout();
  /// Takes all that is in flight for lost. Sending it again starts the timers.
  void go_back();

 private:
  [[nodiscard]] Time own_time() const;
  void charge_window();
  void wake_for_timers();
  void check_for_answer();
  void start_probe();
  void stall();
  void retry();

  QueuePair& qp_;
  SendProgress& progress_;
  std::shared_ptr<SendWindow> window_;  ///< null unless the QP is reliable and has a peer
  SendWindow::Share share_;
  uint32_t window_packets_ = SendWindow::kPacketsPerQp;
  Mode mode_ = Mode::kNormal;
  uint8_t retries_ = 0;
  uint8_t rnr_retries_ = 0;
  /// Since the last progress. Further signs of the same loss are then ignored, in any mode.
  bool has_gone_back_ = false;
  wire::Psn probe_end_;  ///< while probing, where the next packet was when the probe began
  std::optional<wire::Psn> timed_psn_;  ///< the packet whose round trip is being measured
  // These are in own_time().
  Time timed_since_{};
  Time waiting_since_{};
  Time deadline_ = kNever;  ///< of the ACK timeout or the RNR wait
  Time check_at_ = kNever;  ///< when to probe or stall
};

}  // namespace urnic::transport
