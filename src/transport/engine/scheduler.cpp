#include "transport/engine/scheduler.h"

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

/// How many packets a queue pair may send before the next one's turn.
constexpr uint32_t kTurnPackets = 32;

}  // namespace

void Scheduler::schedule(QueuePair& qp) {
  if (by_priority_) [[unlikely]]
    return by_priority_->add(qp.links().turn, qp.links().priority);
  turns_.add(qp.links().turn);
}

void Scheduler::schedule_acknowledgement(QueuePair& qp) {
  acknowledgements_.add(qp.links().acknowledgement);
}

void Scheduler::fill(TxBatch& batch, Engine& engine) {
  if (final_replies_.empty()) return give_turns(batch, engine);
  transmit_final_replies(batch);
}

void Scheduler::transmit_final_replies(TxBatch& batch) {
  auto reply = final_replies_.begin();
  for (; reply != final_replies_.end() && batch.room() != 0; ++reply) {
    const OpenPacket packet = batch.add_roce(nullptr, reply->route, reply->head, 0);
    packet.set(packet.info.aeth, reply->aeth);
    packet.set(packet.info.atomic_ack_eth, wire::Be64(reply->original));
  }
  final_replies_.erase(final_replies_.begin(), reply);
}

void Scheduler::give_turns(TxBatch& batch, Engine& engine) {
  while (batch.room() != 0 && !acknowledgements_.empty()) {
    QueuePair& qp = acknowledgements_.front().qp;
    if (!engine.join_burst(qp)) return;
    qp.links().acknowledgement.unlink();
    qp.transmit_acknowledgement(batch);
  }
  if (by_priority_) [[unlikely]]
    return give_turns_by_priority(batch, engine);
  // Turns are bounded too, since one can be all local operations or flushes.
  for (uint32_t turn = 0; turn < TxBatch::kMaxFrames && batch.room() != 0 && !turns_.empty();
       ++turn) {
    QueuePair& qp = turns_.front().qp;
    if (!engine.join_burst(qp)) return;
    qp.links().turn.unlink();
    if (qp.transmit(batch, std::min(kTurnPackets, batch.room()))) schedule(qp);
  }
}

void Scheduler::give_turns_by_priority(TxBatch& batch, Engine& engine) {
  for (uint32_t turn = 0; turn < TxBatch::kMaxFrames && batch.room() != 0; ++turn) {
    QpList* line = by_priority_->next_line();
    if (line == nullptr || !engine.join_burst(line->front().qp)) return;
    QueuePair& qp = line->front().qp;
    qp.links().turn.unlink();
    if (qp.transmit(batch, std::min(kTurnPackets, batch.room()))) schedule(qp);
  }
}

}  // namespace urnic::transport
