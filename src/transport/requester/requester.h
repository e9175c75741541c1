// The sending half of a connected queue pair. The requester turns send entries into packets, and
// the completer (completer.cpp) retires them as answers arrive, or fail to (silence.cpp). Loss is
// repaired by going back to the oldest unacknowledged packet, so the state is two places in the
// send queue:
//
//   head_psn_    unacknowledged_      next packet      horizon_
//      |  acknowledged  |    in flight     |   to resend   |
#pragma once

#include <memory>
#include <optional>

#include "transport/queues/send_queue.h"
#include "transport/requester/send_window.h"
#include "transport/timeouts.h"
#include "transport/tx_batch.h"
#include "wire/packet.h"

namespace urnic::transport {

class Requester {
 public:
  /// The most packets that may be unacknowledged before a new one is sent.
  static constexpr uint32_t kWindowPackets = 128;
  /// A longer READ is asked for in parts of this size, so that windows hold for it too. The parts
  /// are the same on every attempt, because a duplicate may not reach past its original.
  static constexpr uint32_t kReadPartPackets = 128;
  /// The window of a stalled QP, which is outside the shared one.
  static constexpr uint32_t kStalledPackets = 8;

  explicit Requester(QueuePair& qp) : qp_(qp), share_(qp) {}

  /// Moves to that shared window, or to none.
  void join(std::shared_ptr<SendWindow> window);
  [[nodiscard]] bool has_window() const { return window_ != nullptr; }
  /// Gives up its part of the shared window.
  void stop();
  /// Starts at the head of the send queue, with nothing in flight.
  void start(wire::Psn first);

  /// Sends at most `budget` packets. True if it stopped only for that reason.
  bool transmit(TxBatch& batch, uint32_t budget);
  void handle_response(const wire::RocePacket& packet);
  void handle_timeout();
  /// Makes `entry` fail once those before it have completed.
  void condemn(uint32_t entry);

  /// The PSN of the next new packet.
  [[nodiscard]] wire::Psn horizon() const { return horizon_; }
  /// The PSN of the oldest packet that awaits an answer, or else the horizon.
  [[nodiscard]] wire::Psn unacknowledged() const { return unacknowledged_; }
  /// Whether every entry that was begun has completed.
  [[nodiscard]] bool is_drained() const;

 private:
  enum class Step : uint8_t { kSent, kBlocked };

  [[nodiscard]] uint32_t packets_of(const abi::ControlSegment& control) const;
  [[nodiscard]] wire::Psn next_psn() const { return next_first_psn_ + next_packet_; }
  [[nodiscard]] uint32_t in_flight() const { return next_psn().since(unacknowledged_); }
  [[nodiscard]] uint32_t own_window() const { return stalled_ ? kStalledPackets : kWindowPackets; }
  [[nodiscard]] bool has_entry_to_send();
  [[nodiscard]] bool may_begin(const SendRequest& request) const;
  /// The response packets that the next request for this READ or atomic asks for.
  [[nodiscard]] uint32_t packets_to_ask(const abi::ControlSegment& control) const;
  void update_share();

  Step send_entry(TxBatch& batch, uint32_t& budget);
  Step run_local(const SendRequest& request);
  Step send_message(const SendRequest& request, TxBatch& batch, uint32_t& budget);
  Step send_query(const SendRequest& request, TxBatch& batch, uint32_t& budget);
  OpenPacket open_packet(const SendRequest& request, TxBatch& batch, const PacketHead& head,
                         uint32_t payload_bytes);
  void note_sent(const SendRequest& request, uint32_t packets);
  Step fail_in_order(Fault fault);

  // The completer.
  bool acknowledge(wire::Psn until);
  void retire_head(const abi::ControlSegment& control);
  void note_progress(uint32_t packets);
  void handle_nak(const wire::RocePacket& packet);
  void handle_rnr_nak(uint8_t timer_code);
  void handle_result(const wire::RocePacket& packet);
  Fault place_result(const SendRequest& request, const wire::RocePacket& packet);
  void retry_once(Counter reason);
  void retry();
  void go_back();
  void rewind();

  // Silence.
  void start_waiting();
  void set_alarm();
  void check_silence();
  void probe();

  QueuePair& qp_;
  wire::Psn head_psn_;  ///< the first PSN of the send queue's head
  wire::Psn unacknowledged_;
  wire::Psn horizon_;
  SendQueue::Position next_;
  wire::Psn next_first_psn_;
  uint32_t next_packet_ = 0;  ///< within the entry at `next_`
  uint32_t begun_ = 0;        ///< one past the newest entry that has ever been begun
  std::optional<uint32_t> condemned_;
  std::shared_ptr<SendWindow> window_;  ///< null unless the QP is reliable and has a peer
  SendWindow::Share share_;
  // Times are by the QP's own clock.
  Time deadline_ = kNever;  ///< of the ACK timeout or the RNR wait
  Time check_at_ = kNever;
  Time waiting_since_{};
  std::optional<wire::Psn> probe_end_;  ///< where the next packet was when the probe began
  std::optional<wire::Psn> timed_;      ///< the packet whose round trip is being measured
  Time timed_since_{};
  bool stalled_ = false;
  uint8_t queries_in_flight_ = 0;  ///< READs and atomics between the head and `next_`
  uint8_t retries_ = 0;
  uint8_t rnr_retries_ = 0;
  bool rnr_waiting_ = false;
  /// Since the last progress, so further signs of the same loss are ignored.
  bool rewound_ = false;
};

}  // namespace urnic::transport
