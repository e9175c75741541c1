#include "transport/responder/reply_queue.h"

#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

using wire::Aeth;
using wire::Be24;
using wire::Code;

Code response_code(bool first, bool last) {
  if (first) return last ? Code::kReadResponseOnly : Code::kReadResponseFirst;
  return last ? Code::kReadResponseLast : Code::kReadResponseMiddle;
}

}  // namespace

uint32_t ReplyQueue::waiting() const {
  uint32_t count = 0;
  for (uint32_t i = 0; i < count_; ++i) {
    const Reply& reply = replies_[(first_ + i) % replies_.size()];
    if (!reply.is_repeat && !reply.begun) ++count;
  }
  return count;
}

MemoryHold* ReplyQueue::hold_on_sources() const {
  for (uint32_t i = 0; i < count_; ++i) {
    const Reply& reply = replies_[(first_ + i) % replies_.size()];
    if (reply.remaining == 0) continue;
    if (MemoryHold* hold = qp_.receiver().hold_on_srq(reply.srq_number)) return hold;
  }
  return nullptr;
}

void ReplyQueue::add(Reply reply) {
  reply.ack_first = syndrome_ == Aeth::kAckWithoutCredits;
  if (reply.ack_first) syndrome_.reset();
  at(count_++) = reply;
  schedule();
}

void ReplyQueue::add_repeat(Reply reply) {
  drop_from(reply.psn);
  if (count_ >= abi::kMaxReadsInFlight) return;
  reply.is_repeat = true;
  expected_at_repeat_ = responder_.expected();
  add(reply);
}

void ReplyQueue::drop_from(wire::Psn psn) {
  while (count_ != 0) {
    const Reply& newest = at(count_ - 1);
    if (newest.psn + (path_.packets_for(newest.remaining) - 1) < psn) break;
    --count_;
  }
}

void ReplyQueue::owe_ack() {
  // A NAK that is owed says all that the ACK would.
  if (!syndrome_) owe_nak(Aeth::kAckWithoutCredits);
}

void ReplyQueue::owe_nak(uint8_t syndrome) {
  syndrome_ = syndrome;
  schedule();
}

void ReplyQueue::cancel_rnr_nak() {
  if (syndrome_ && Aeth{*syndrome_}.is_rnr_nak()) syndrome_ = Aeth::kAckWithoutCredits;
}

void ReplyQueue::owe_fatal_nak(wire::Nak nak, wire::Psn psn) {
  drop_from(psn);
  fatal_psn_ = psn;
  owe_nak(static_cast<uint8_t>(nak));
}

void ReplyQueue::hand_to_engine() {
  const auto hand_over = [&](Code code, wire::Psn psn, Aeth aeth, uint64_t original = 0) {
    qp_.engine().scheduler().add_final_reply(
        {path_.route, {path_.opcode(code), path_.peer_number, psn}, aeth, original});
  };
  for (; count_ != 0; pop()) {
    const Reply& reply = at(0);
    if (reply.ack_first) {
      hand_over(Code::kAck, reply.psn - 1, {Aeth::kAckWithoutCredits, Be24(reply.msn - 1)});
    }
    if (reply.remaining != 0) break;
    hand_over(reply.is_atomic ? Code::kAtomicAck : Code::kReadResponseOnly, reply.psn,
              {Aeth::kAckWithoutCredits, Be24(reply.msn)}, reply.address_or_original);
  }
  if (count_ == 0 && syndrome_) {
    hand_over(Code::kAck, acknowledged_psn(), {*syndrome_, Be24(responder_.msn())});
  }
  count_ = 0;
  end_pause();
  syndrome_.reset();
  fatal_psn_.reset();
}

void ReplyQueue::schedule() {
  if (count_ == 0) return qp_.engine().scheduler().schedule_acknowledgement(qp_);
  qp_.engine().scheduler().schedule(qp_);
}

void ReplyQueue::pop() {
  first_ = (first_ + 1) % replies_.size();
  --count_;
}

void ReplyQueue::pause_until(Time time) {
  resume_time_ = time;
  qp_.engine().wake_by(qp_, time);
}

void ReplyQueue::handle_pause_timer() {
  if (resume_time_ > qp_.engine().now()) return qp_.engine().wake_by(qp_, resume_time_);
  end_pause();
  if (is_pending()) schedule();
}

bool ReplyQueue::transmit(TxBatch& batch, uint32_t& budget) {
  while (budget != 0 && is_pending()) {
    if (is_paused() && count_ != 0 && !at(0).ack_first) [[unlikely]]
      return false;
    --budget;
    if (count_ != 0) {
      send_next_of(at(0), batch, budget);
    } else {
      transmit_acknowledgement(batch);
    }
  }
  return is_pending();
}

/// The PSN of the ACK or NAK that is owed.
wire::Psn ReplyQueue::acknowledged_psn() const {
  return fatal_psn_.value_or(responder_.expected() - (Aeth{*syndrome_}.is_ack() ? 1 : 0));
}

void ReplyQueue::transmit_acknowledgement(TxBatch& batch) {
  if (count_ != 0 || !syndrome_) return;
  send(batch, Code::kAck, acknowledged_psn(), {*syndrome_, Be24(responder_.msn())});
  syndrome_.reset();
}

void ReplyQueue::send_next_of(Reply& reply, TxBatch& batch, uint32_t& budget) {
  const Aeth aeth{Aeth::kAckWithoutCredits, Be24(reply.msn)};
  if (std::exchange(reply.ack_first, false)) {
    send(batch, Code::kAck, reply.psn - 1, {aeth.syndrome, Be24(reply.msn - 1)});
    return;
  }
  if (reply.is_atomic) {
    const OpenPacket packet = send(batch, Code::kAtomicAck, reply.psn, aeth);
    packet.set(packet.info.atomic_ack_eth, wire::Be64(reply.address_or_original));
    return pop();
  }

  Engine& engine = qp_.engine();
  const uint32_t length = std::min(reply.remaining, path_.mtu_bytes);
  const std::optional<Extent> source =
      engine.keys().resolve_remote(qp_.receiver().claimant(reply.srq_number), reply.rkey,
                                   reply.address_or_original, length, IBV_ACCESS_REMOTE_READ);
  // A peer that has moved on may have had its answer, and given up the key. If not, it asks again.
  if (!source && reply.is_repeat && responder_.expected() != expected_at_repeat_) return pop();
  if (!source) {
    const KeyFinding key =
        engine.keys().examine_remote(qp_.receiver().claimant(reply.srq_number), reply.rkey,
                                     reply.address_or_original, length, IBV_ACCESS_REMOTE_READ);
    return qp_.failures().fail_request(Fault::kRemoteKey, reply.psn,
                                       {.operation = wire::Operation::kRead, .key = key});
  }

  const bool last = length == reply.remaining;
  const bool first = !std::exchange(reply.begun, true);
  const OpenPacket packet = send(batch, response_code(first, last), reply.psn, aeth, length);
  fill_response(reply, *source, packet, batch);
  if (last) return pop();
  if (!first) repeat_middle_response(reply, batch, budget);
}

/// Gives the newest frame its payload, and moves the reply on by one packet.
void ReplyQueue::fill_response(Reply& reply, const Extent& source, const OpenPacket& packet,
                               TxBatch& batch) {
  Engine& engine = qp_.engine();
  if (!engine.defer_payload(batch, source, packet.payload(), /*may_lend=*/true)) {
    engine.dma().read(
        source, packet.payload(),
        engine.origin(qp_, Origin::Role::kTargetData, reply.psn.value(), batch.size() - 1));
  }
  reply.psn += 1;
  reply.address_or_original += source.length;
  reply.remaining -= source.length;
}

/// Makes further middle packets from the one that has just been built, with one check of the key.
void ReplyQueue::repeat_middle_response(Reply& reply, TxBatch& batch, uint32_t& budget) {
  const uint32_t mtu = path_.mtu_bytes;
  if (budget == 0 || reply.remaining <= mtu) return;
  const CheckedKey key = qp_.engine().keys().check_for_peer(
      qp_.receiver().claimant(reply.srq_number), reply.rkey, IBV_ACCESS_REMOTE_READ);
  const TxBatch::Pattern pattern = batch.pattern_of_newest(path_.route);
  for (; budget != 0 && reply.remaining > mtu &&
         key.covers(reply.rkey, reply.address_or_original, mtu);
       --budget) {
    const OpenPacket packet = batch.add_roce(pattern, reply.psn);
    fill_response(reply, key.extent(reply.address_or_original, mtu), packet, batch);
  }
}

OpenPacket ReplyQueue::send(TxBatch& batch, Code code, wire::Psn psn, Aeth aeth,
                            uint32_t payload_bytes) {
  const OpenPacket packet =
      batch.add_roce(qp_, path_.route, {path_.opcode(code), path_.peer_number, psn}, payload_bytes);
  packet.set(packet.info.aeth, aeth);
  return packet;
}

}  // namespace urnic::transport
