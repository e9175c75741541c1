// Decides whose frames an engine sends next: first the final replies of queue pairs that have gone,
// then acknowledgements, and then a turn of a few packets for each queue pair that has work.
#pragma once

#include <memory>
#include <vector>

#include "transport/engine/priority_turns.h"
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
  explicit Scheduler(bool has_modelled_link)
      : by_priority_(has_modelled_link ? std::make_unique<PriorityTurns>() : nullptr) {}

  /// Gives the QP a turn, unless it is already waiting for one.
  void schedule(QueuePair& qp);
  /// Acknowledgements go ahead of all data, so that a busy port does not make its peers time out.
  void schedule_acknowledgement(QueuePair& qp);
  /// Sends the reply ahead of every later packet. It allocates.
  void add_final_reply(const FinalReply& reply) { final_replies_.push_back(reply); }
  /// On a modelled link, the QPs of these priorities get no turn, and do not count as work.
  void set_backlogged(wire::PrioritySet priorities) { by_priority_->set_backlogged(priorities); }

  [[nodiscard]] bool has_work() const {
    return !turns_.empty() || !acknowledgements_.empty() || !final_replies_.empty() ||
           (by_priority_ && by_priority_->has_turn());
  }
  /// Adds frames until the batch is full, or the next QP cannot join the engine's burst.
  void fill(TxBatch& batch, Engine& engine);

 private:
  void transmit_final_replies(TxBatch& batch);
  void give_turns(TxBatch& batch, Engine& engine);
  [[gnu::noinline]] void give_turns_by_priority(TxBatch& batch, Engine& engine);

  QpList turns_;
  std::unique_ptr<PriorityTurns> by_priority_;  ///< on a modelled link, in place of `turns_`
  QpList acknowledgements_;
  std::vector<FinalReply> final_replies_;
};

}  // namespace urnic::transport
