// The sending half of a connected queue pair. Its send loop (requester.cpp) turns send entries into
// packets, and makes runs of like packets from the first of each (send_runs.cpp). Its completer
// (completer.cpp) retires the entries as answers arrive. Both move its SendProgress forward. Its
// LossRecovery moves that back, and holds the mode that limits the loop.
#pragma once

#include <memory>
#include <optional>

#include "transport/packet_run.h"
#include "transport/qp/path.h"
#include "transport/requester/loss_recovery.h"
#include "transport/tx_batch.h"
#include "wire/packet.h"

namespace urnic::transport {

class Requester {
 public:
  /// A longer READ is asked for in parts of this size, so that windows hold for it too. The parts
  /// are the same on every attempt, because a duplicate may not reach past its original.
  static constexpr uint32_t kReadPartPackets = 128;

  Requester(QueuePair& qp, const Path& path) : qp_(qp), path_(path), recovery_(qp, progress_) {}

  // The shared window, as in LossRecovery.
  void join_window(std::shared_ptr<SendWindow> window) { recovery_.join_window(std::move(window)); }
  [[nodiscard]] bool has_window() const { return recovery_.has_window(); }
  void release_window() { recovery_.release_window(); }

  /// Starts at the head of the send queue, with nothing in flight.
  void start(wire::Psn first);

  /// Sends at most `budget` packets. True if it stopped only for that reason.
  bool transmit(TxBatch& batch, uint32_t budget);
  void handle_response(const wire::RocePacket& packet);
  /// As Responder::continue_run(), for the middle packets of a READ's response.
  uint32_t continue_run(const wire::RocePacket& accepted, PacketRun& run);
  void handle_timeout() { recovery_.handle_timeout(); }
  /// For an entry whose payload could not be copied. It fails once those before it have completed.
  void fail_unreadable_entry(uint32_t entry);

  /// The PSN of the next new packet.
  [[nodiscard]] wire::Psn horizon() const { return progress_.horizon; }
  /// The PSN of the oldest packet that awaits an answer, or else the horizon.
  [[nodiscard]] wire::Psn unacknowledged() const { return progress_.unacknowledged; }
  /// Whether every entry that was begun has completed.
  [[nodiscard]] bool is_drained() const;

 private:
  enum class Step : uint8_t { kSent, kBlocked };

  [[nodiscard]] uint32_t packets_of(const abi::ControlSegment& control) const;
  [[nodiscard]] bool has_entry_to_send();
  [[nodiscard]] bool may_begin(const SendRequest& request) const;
  /// The response packets that the next request for this READ or atomic asks for.
  [[nodiscard]] uint32_t packets_to_ask(const abi::ControlSegment& control) const;

  Step send_entry(TxBatch& batch, uint32_t& budget);
  Step run_local(const SendRequest& request);
  Step send_message(const SendRequest& request, TxBatch& batch, uint32_t& budget);
  Step send_read_or_atomic(const SendRequest& request, TxBatch& batch, uint32_t& budget);
  OpenPacket open_packet(const SendRequest& request, TxBatch& batch, const PacketHead& head,
                         uint32_t payload_bytes);
  static void set_extensions(const OpenPacket& packet, const abi::SendHeader& header,
                             uint32_t offset, uint32_t length);
  void note_sent(const SendRequest& request, uint32_t packets);
  Step fail_in_order(Fault fault);

  // Each follows the packet that has just been sent for `request` with others of the same headers.
  [[nodiscard]] uint32_t room_for_run(uint32_t budget) const;
  void repeat_middle_packet(const SendRequest& request, TxBatch& batch, uint32_t& budget);
  void repeat_short_message(const SendRequest& request, TxBatch& batch, uint32_t& budget);

  // The completer.
  bool acknowledge(wire::Psn until);
  void retire_unsignalled(wire::Psn until);
  void retire_head(const abi::ControlSegment& control);
  void note_progress(uint32_t packets);
  void handle_nak(const wire::RocePacket& packet);
  void handle_result(const wire::RocePacket& packet);
  Fault place_result(const SendRequest& request, const wire::RocePacket& packet);
  [[nodiscard]] bool names_shadow(const SendRequest& request) const;
  [[gnu::noinline]] bool place_with_shadow(const SendRequest& request,
                                           const wire::RocePacket& packet, uint64_t offset,
                                           const Extents& extents);

  QueuePair& qp_;
  const Path& path_;
  SendProgress progress_;
  std::optional<uint32_t> unreadable_entry_;
  LossRecovery recovery_;
};

}  // namespace urnic::transport
