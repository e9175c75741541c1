#include "transport/qp/receiver.h"

#include <utility>

#include "abi/cache_line.h"
#include "transport/queue_pair.h"

namespace urnic::transport {

bool Receiver::has_own_queue() const {
  return qp_.setup().receives && !qp_.setup().receives->setup().shared;
}

ReceiveQueue* Receiver::queue_for(uint32_t srq_number) const {
  if (qp_.type() != IBV_QPT_XRC_RECV) return qp_.setup().receives.get();
  ReceiveQueue* srq = qp_.engine().tables().xrc_srqs.find(srq_number, qp_.engine().index());
  return srq != nullptr && srq->setup().xrcd->identity == qp_.setup().xrcd->identity ? srq
                                                                                     : nullptr;
}

KeyTable::Claimant Receiver::claimant(uint32_t srq_number) const {
  if (qp_.type() != IBV_QPT_XRC_RECV) return {qp_.pd(), qp_.number()};
  const ReceiveQueue* srq = queue_for(srq_number);
  return {srq != nullptr ? srq->setup().pd.get() : nullptr, qp_.number()};
}

MemoryHold* Receiver::hold_on_srq(uint32_t srq_number) const {
  const ReceiveQueue* srq = qp_.type() == IBV_QPT_XRC_RECV ? queue_for(srq_number) : nullptr;
  return srq != nullptr && srq->memory_hold().is_held() ? &srq->memory_hold() : nullptr;
}

ReceiveQueue* Receiver::queue() const { return queue_for(queue_number_); }

Receiver::Outcome Receiver::begin(ReceiveQueue& queue, uint64_t needed) {
  if (!held_) {
    if (!queue.peek(request_)) return Outcome::kNonePosted;
    if (request_.capacity < needed) return Outcome::kTooSmall;
    queue.consume();
    queue_number_ = queue.number();
    held_ = true;
  }
  filled_ = 0;
  return Outcome::kTaken;
}

/// The program's core has the lines of its buffers, and a small message cannot hide the wait for
/// them. Buffers are mostly posted at even steps, so this asks for one that is a few steps on.
void Receiver::prefetch_later_buffer(const Extent& target) {
  constexpr uintptr_t kStepsAhead = 4;
  constexpr uint32_t kSmallBytes = 256;
  const auto start = reinterpret_cast<uintptr_t>(target.direct);
  const uintptr_t step = start - std::exchange(last_start_, start);
  if (std::exchange(last_step_, step) != step || step == 0 || target.length > kSmallBytes) return;
  for (uint32_t offset = 0; offset < target.length; offset += abi::kBlockBytes) {
    abi::claim_cache_line(reinterpret_cast<const void*>(start + kStepsAhead * step + offset));
  }
}

Fault Receiver::append(const MessageParts& parts, bool ends_message, wire::Psn psn) {
  uint32_t length = 0;
  for (const wire::Bytes part : parts) length += part.size();
  if (filled_ + length > std::min<uint64_t>(request_.capacity, abi::kMaxMessageBytes)) {
    return Fault::kReceiveTooSmall;
  }

  Engine& engine = qp_.engine();
  const ProtectionDomain& pd = *queue()->setup().pd;
  const Origin origin = engine.origin(qp_, Origin::Role::kReceiveData, psn.value());
  for (const wire::Bytes part : parts) {
    if (part.empty()) continue;
    Extents extents;
    if (!engine.keys().resolve_local(pd, request_.list(), filled_, part.size(),
                                     IBV_ACCESS_LOCAL_WRITE, extents)) {
      return Fault::kReceiveKey;
    }
    length -= part.size();
    if (filled_ == 0 && ends_message) prefetch_later_buffer(extents.all().front());
    engine.dma().scatter(extents.all(), part.data(), origin, ends_message && length == 0);
    filled_ += part.size();
  }
  return Fault::kNone;
}

StagedCompletion& Receiver::finish(ibv_wc_opcode opcode, uint32_t flow_tag) {
  const ReceiveQueue::Setup& source = queue()->setup();
  CompletionQueue& cq = source.cq ? *source.cq : *qp_.receive_cq();
  cq.expect();
  StagedCompletion& staged = qp_.engine().completions().add(qp_, cq, qp_.engine().now());
  staged.is_receive = true;
  abi::Completion& completion = staged.completion;
  completion.wr_id = request_.header.wr_id;
  completion.cookie = source.cookie;
  completion.entry_index = request_.index;
  completion.opcode = opcode;
  completion.byte_length = filled_;
  completion.flow_tag = flow_tag;
  held_ = false;
  return staged;
}

void Receiver::abort(Fault fault) {
  if (!std::exchange(held_, false) || queue() == nullptr) return;
  filled_ = 0;
  abi::Completion& completion = finish(IBV_WC_RECV, 0).completion;
  completion.status = info_of(fault).status;
  completion.vendor_error = static_cast<uint8_t>(fault);
  completion.has_explanation = std::exchange(flags_next_error_, false) ? 1 : 0;
  if (completion.status == IBV_WC_WR_FLUSH_ERR) qp_.count(Counter::kResponderFlush);
}

void Receiver::flush() {
  if (!has_own_queue()) return;
  ReceiveQueue& own = *qp_.setup().receives;
  for (uint32_t i = 0; i < abi::kMaxWorkRequests && begin(own) == Outcome::kTaken; ++i)
    abort(Fault::kNone);
}

void Receiver::reset() {
  if (has_own_queue()) qp_.setup().receives->reset();
  held_ = false;
}

}  // namespace urnic::transport
