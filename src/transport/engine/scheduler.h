// Decides whose frames an engine sends next: first the final replies of queue pairs that have gone,
// then acknowledgements, and then a turn of a few packets for each queue pair that has work.
#pragma once

#include <vector>

#include "transport/engine/qp_list.h"
#include "transport/tx_batch.h"

namespace urnic::transport {

class Engine;

/// A reply that a queue pair still owed when it was destroyed or reset.
struct FinalReply {
  wire::RoceRoute route;
  PacketHead head;
  wire::Aeth aeth;
  uint64_t original;  ///< the result of an atomic
};

class Scheduler {
 public:
  /// Gives the QP a turn, unless it is already waiting for one.
  void schedule(QueuePair& qp);
  /// Acknowledgements go ahead of all data, so that a busy port does not make its peers time out.
  void schedule_acknowledgement(QueuePair& qp);
  /// Sends the reply ahead of every later packet. It allocates.
  void add_final_reply(const FinalReply& reply) { final_replies_.push_back(reply); }

  [[nodiscard]] bool has_work() const {
    return !turns_.empty() || !acknowledgements_.empty() || !final_replies_.empty();
  }
  /// Adds frames until the batch is full, or the next QP cannot join the engine's burst.
  void fill(TxBatch& batch, Engine& engine);

 private:
  void transmit_final_replies(TxBatch& batch);
  void give_turns(TxBatch& batch, Engine& engine);

  QpList turns_;
  QpList acknowledgements_;
  std::vector<FinalReply> final_replies_;
};

}  // namespace urnic::transport
