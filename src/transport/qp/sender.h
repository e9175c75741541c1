// The send queue of a queue pair of any type: it fetches the payload of an entry for a frame, and
// completes the entries in order.
#pragma once

#include "transport/engine/completion_stage.h"
#include "transport/queues/send_queue.h"
#include "transport/tx_batch.h"

namespace urnic::transport {

class Sender {
 public:
  Sender(QueuePair& qp, Mapped<abi::SendRing> memory, ibv_qp_type type)
      : qp_(qp), queue_(std::move(memory), type) {}

  SendQueue& queue() { return queue_; }
  [[nodiscard]] const SendQueue& queue() const { return queue_; }

  /// The part of a request's data that one frame carries.
  struct Part {
    uint32_t entry;
    uint32_t offset;
    uint32_t length;
    bool may_lend = false;  ///< as in TxBatch::Frame
  };
  /// Checks part of a request's data before a frame is spent on it.
  bool resolve_payload(const SendRequest& request, uint32_t offset, uint32_t length,
                       Extents& extents) const;
  /// Has that part copied to `payload`, which is in the newest frame of `batch`.
  void gather_payload(const SendRequest& request, const Part& part, const Extents& extents,
                      uint8_t* payload, TxBatch& batch);
  /// The same for a part that lies in one extent.
  void read_payload(const Part& part, const Extent& source, uint8_t* payload, TxBatch& batch);

  /// Completes the head of the queue, whose control segment this is.
  void complete(const abi::ControlSegment& control);
  /// Whether complete() would now do no more for an unsignalled entry than to pop it.
  [[nodiscard]] bool completes_silently() const;
  /// Completes the head of the queue with the fault's status, if the queue has an entry.
  void abort(Fault fault);
  /// Flushes no more than a queue's worth of entries. Later posts ring the doorbell.
  void flush();
  /// Flags the next failed completion, so that the shim fetches its explanation.
  void flag_next_error() { flags_next_error_ = true; }
  /// For a fault of the head of the queue. `failed_copy` describes the copy that failed last.
  [[nodiscard, gnu::cold, gnu::noinline]] Evidence evidence(Fault fault,
                                                            const Evidence& failed_copy);

 private:
  StagedCompletion& stage(const abi::ControlSegment& control);

  QueuePair& qp_;
  SendQueue queue_;
  bool flags_next_error_ = false;
};

}  // namespace urnic::transport
