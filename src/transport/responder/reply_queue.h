// What a responder owes its peer, in the order in which it must be sent: the answers to READs and
// atomics, then one ACK or NAK that stands for all the packets since.
#pragma once

#include <array>
#include <optional>

#include "abi/capacity.h"
#include "transport/diagnostics/fault.h"
#include "transport/memory/dma.h"
#include "transport/memory/memory_hold.h"
#include "transport/qp/path.h"
#include "transport/timeouts.h"
#include "transport/tx_batch.h"

namespace urnic::transport {

class Responder;

/// The answer to one READ, atomic or FLUSH.
struct Reply {
  wire::Psn psn;  ///< of its next packet
  uint32_t msn;
  uint64_t address_or_original;
  uint32_t rkey;
  uint32_t remaining;  ///< bytes
  uint32_t srq_number;
  bool is_atomic;
  bool is_repeat;  ///< it answers a duplicate, and so takes none of the peer's allowance
  bool begun;
  bool ack_first;  ///< some hardware does not take a result as the ACK for what came before it
};

class ReplyQueue {
 public:
  ReplyQueue(QueuePair& qp, const Path& path, const Responder& responder)
      : qp_(qp), path_(path), responder_(responder) {}

  /// How many replies to new requests have not been begun.
  [[nodiscard]] uint32_t waiting() const;
  [[nodiscard]] bool is_full() const { return count_ == replies_.size(); }
  [[nodiscard]] bool has_replies() const { return count_ != 0; }
  [[nodiscard]] bool is_pending() const { return count_ != 0 || syndrome_; }
  /// The hold, if any, on an XRC SRQ whose memory a reply has yet to read.
  [[nodiscard]] MemoryHold* hold_on_sources() const;

  /// Requires room.
  void add(Reply reply);
  /// Answers a duplicate. The peer has gone back, so all that was owed from there on is dropped.
  void add_repeat(Reply reply);

  /// Both of these describe the responder's state as it is when they are sent.
  void owe_ack();
  void owe_nak(uint8_t syndrome);
  /// An RNR NAK that has not left is void once its packet gets through.
  void cancel_rnr_nak();
  /// Drops whatever was owed for `psn` and later, and ends with this NAK.
  void owe_fatal_nak(wire::Nak nak, wire::Psn psn);
  /// For a QP that is destroyed or reset. The engine takes over all that is owed, up to the first
  /// READ that still needs the program's memory, so that what was delivered does not fail at its
  /// sender. The queue is then empty.
  void hand_to_engine();

  /// No reply is sent before that time, but only the ACK for what came before the first.
  void pause_until(Time time);
  [[nodiscard]] bool is_paused() const { return resume_time_ != Time::zero(); }
  /// Requires a pause, which it ends if that has run out.
  void handle_pause_timer();
  void end_pause() { resume_time_ = {}; }

  /// Sends at most `budget` packets, and takes them off it. True if more are owed.
  bool transmit(TxBatch& batch, uint32_t& budget);
  /// Sends the ACK or NAK, unless it must wait behind a reply.
  void transmit_acknowledgement(TxBatch& batch);

 private:
  [[nodiscard]] Reply& at(uint32_t index) { return replies_[(first_ + index) % replies_.size()]; }
  [[nodiscard]] wire::Psn acknowledged_psn() const;
  void drop_from(wire::Psn psn);
  void schedule();
  /// Sends one packet, and then up to `budget` more that are like it.
  void send_next_of(Reply& reply, TxBatch& batch, uint32_t& budget);
  void fill_response(Reply& reply, const Extent& source, const OpenPacket& packet, TxBatch& batch);
  void repeat_middle_response(Reply& reply, TxBatch& batch, uint32_t& budget);
  OpenPacket send(TxBatch& batch, wire::Code code, wire::Psn psn, wire::Aeth aeth,
                  uint32_t payload_bytes = 0);
  void pop();

  QueuePair& qp_;
  const Path& path_;
  const Responder& responder_;
  // Room for a full set of repeats, and for the new requests that may follow them.
  std::array<Reply, size_t{2} * abi::kMaxReadsInFlight> replies_{};
  uint32_t first_ = 0;
  uint32_t count_ = 0;
  std::optional<uint8_t> syndrome_;
  std::optional<wire::Psn> fatal_psn_;
  wire::Psn expected_at_repeat_;
  Time resume_time_{};
};

}  // namespace urnic::transport
