// The receive that a queue pair is filling. It is taken from a queue at a message's first packet
// and completed at its last.
#pragma once

#include <array>

#include "transport/engine.h"
#include "transport/queues/receive_queue.h"

namespace urnic::transport {

/// A received message, in the parts from which it is put together.
using MessageParts = std::array<wire::Bytes, 3>;

class Receiver {
 public:
  explicit Receiver(QueuePair& qp) : qp_(qp) {}

  enum class Outcome : uint8_t { kTaken, kNonePosted, kTooSmall };

  /// Starts a message, with the receive that an abandoned one left or else the next of `queue`.
  /// A receive of less than `needed` bytes stays posted.
  Outcome begin(ReceiveQueue& queue, uint64_t needed = 0);
  [[nodiscard]] bool draws_from(const ReceiveQueue& queue) const {
    return queue.number() == queue_number_;
  }

  /// Places the next bytes of the message.
  Fault append(const MessageParts& parts, bool ends_message, wire::Psn psn);

  /// Completes the receive. The caller adds what only it knows.
  StagedCompletion& finish(ibv_wc_opcode opcode, uint32_t flow_tag);
  /// Completes the receive with the fault's status, if there is a receive.
  void abort(Fault fault);
  /// For a fault of begin() or append(), when that many more bytes had come.
  [[nodiscard]] Evidence evidence(Fault fault, uint64_t arriving) const;
  void forget() { held_ = false; }

 private:
  [[nodiscard]] ReceiveQueue* queue() const;
  void expect_next(const Extent& target);

  QueuePair& qp_;
  ReceiveRequest request_{};
  uint64_t filled_ = 0;
  uintptr_t last_start_ = 0;
  uintptr_t last_step_ = 0;
  uint32_t queue_number_ = 0;  ///< not a pointer, since an XRC SRQ can go at any time
  bool held_ = false;
};

}  // namespace urnic::transport
