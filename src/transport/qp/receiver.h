// Where a queue pair's receives come from, and the receive that it is filling. A receive is taken
// from a queue at a message's first packet, and completed at its last.
#pragma once

#include <array>

#include "transport/engine/completion_stage.h"
#include "transport/queues/receive_queue.h"

namespace urnic::transport {

/// A received message, in the parts from which it is put together.
using MessageParts = std::array<wire::Bytes, 3>;

class Receiver {
 public:
  explicit Receiver(QueuePair& qp) : qp_(qp) {}

  /// False if it draws on an SRQ, or takes no receives at all.
  [[nodiscard]] bool has_own_queue() const;
  /// The number matters only for XRC, where a wrong one gives null.
  [[nodiscard]] ReceiveQueue* queue_for(uint32_t srq_number) const;
  /// In whose name a peer's request reaches memory. Its domain is null if the SRQ is unknown.
  [[nodiscard]] KeyTable::Claimant claimant(uint32_t srq_number) const;
  /// Null unless this is an XRC receive QP, and the SRQ's memory is held.
  [[nodiscard]] MemoryHold* hold_on_srq(uint32_t srq_number) const;

  enum class Outcome : uint8_t { kTaken, kNonePosted, kTooSmall };

  /// Starts a message, with the receive that an abandoned one left or else the next of `queue`.
  /// A receive of less than `needed` bytes stays posted.
  Outcome begin(ReceiveQueue& queue, uint64_t needed = 0);
  [[nodiscard]] bool draws_from(const ReceiveQueue& queue) const {
    return queue.number() == queue_number_;
  }

  /// Places the next packet of a connected QP's message.
  Fault append(const wire::RocePacket& packet);
  /// Where the message's next bytes go, if they are in one scatter entry and have no shadow.
  [[nodiscard]] std::optional<Extent> next_extent(uint32_t length) const;
  /// Counts bytes that the caller has placed there.
  void note_placed(uint32_t length) { filled_ += length; }
  /// Places the whole message of an unconnected QP.
  Fault fill(const MessageParts& parts);

  /// For a receive that a WRITE with immediate data uses. `address` is as registered.
  void note_written_address(uint64_t address) const {
    if (request_.header.shadow != 0) [[unlikely]]
      write_address_to_shadow(address);
  }

  /// Completes the receive. The caller adds what only it knows.
  StagedCompletion& finish(ibv_wc_opcode opcode, uint32_t flow_tag);
  /// Completes the receive with the fault's status, if there is a receive.
  void abort(Fault fault);
  /// For a fault of begin(), append() or fill(), when that many more bytes had come.
  [[nodiscard, gnu::cold, gnu::noinline]] Evidence evidence(Fault fault, uint64_t arriving) const;
  /// Flushes no more than a queue's worth of the QP's own receives. Later posts ring the doorbell.
  void flush();
  /// Flags the next failed completion, so that the shim fetches its explanation.
  void flag_next_error() { flags_next_error_ = true; }
  /// Forgets the receive in hand, and empties the QP's own queue.
  void reset();

 private:
  [[nodiscard]] ReceiveQueue* queue() const;
  [[nodiscard]] bool has_room_for(uint32_t length) const;
  bool resolve_next(uint32_t length, Extents& extents) const;
  void place(const Extents& extents, wire::Bytes bytes, bool ends_message, wire::Psn psn);
  [[nodiscard]] const ContextCheck* check() const;
  [[gnu::noinline]] void place_with_shadow(const Extents& extents, wire::Bytes bytes,
                                           bool ends_message, wire::Psn psn);
  [[gnu::cold, gnu::noinline]] void write_address_to_shadow(uint64_t address) const;

  QueuePair& qp_;
  ReceiveRequest request_{};
  uint64_t filled_ = 0;
  uint32_t queue_number_ = 0;  ///< not a pointer, since an XRC SRQ can go at any time
  bool held_ = false;
  bool flags_next_error_ = false;
};

}  // namespace urnic::transport
