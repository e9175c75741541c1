#include "transport/qp/receiver.h"

#include <utility>

#include "transport/check/shadowed_buffer.h"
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

bool Receiver::has_room_for(uint32_t length) const {
  return filled_ + length <= std::min<uint64_t>(request_.capacity, abi::kMaxMessageBytes);
}

/// Checks the keys for the next bytes of the receive.
bool Receiver::resolve_next(uint32_t length, Extents& extents) const {
  return qp_.engine().keys().resolve_local(*queue()->setup().pd, request_.list(), filled_, length,
                                           IBV_ACCESS_LOCAL_WRITE, extents);
}

/// That of the context which posted the receive.
const ContextCheck* Receiver::check() const {
  if (qp_.type() != IBV_QPT_XRC_RECV) return qp_.check();
  return queue() != nullptr ? queue()->check() : nullptr;
}

void Receiver::place_with_shadow(const Extents& extents, wire::Bytes bytes, bool ends_message,
                                 wire::Psn psn) {
  Engine& engine = qp_.engine();
  const ShadowedBuffer buffer{check(), request_.header.shadow, *queue()->setup().pd,
                              request_.list()};
  const Origin origin = engine.origin(qp_, Origin::Role::kReceiveData, psn.value());
  if (!buffer.place(engine, {filled_, bytes, extents.all(), origin, ends_message})) {
    engine.dma().scatter(extents.all(), bytes.data(), origin, ends_message);
  }
  filled_ += bytes.size();
}

void Receiver::write_address_to_shadow(uint64_t address) const {
  if (check() == nullptr) return;
  if (const std::optional<Shadow> shadow = check()->find_shadow(request_.header.shadow)) {
    shadow->header->written_address = address;
  }
}

void Receiver::place(const Extents& extents, wire::Bytes bytes, bool ends_message, wire::Psn psn) {
  if (request_.header.shadow != 0) [[unlikely]]
    return place_with_shadow(extents, bytes, ends_message, psn);
  Engine& engine = qp_.engine();
  filled_ += bytes.size();
  if (ends_message && extents.all().size() == 1 &&
      engine.dma().try_write_small(extents.all().front(), bytes.data())) {
    return;
  }
  engine.dma().scatter(extents.all(), bytes.data(),
                       engine.origin(qp_, Origin::Role::kReceiveData, psn.value()), ends_message);
}

Fault Receiver::append(const wire::RocePacket& packet) {
  const size_t length = packet.payload.size();
  if (!has_room_for(length)) return Fault::kReceiveTooSmall;
  if (length == 0) return Fault::kNone;
  Extents extents;
  if (!resolve_next(length, extents)) return Fault::kReceiveKey;
  place(extents, {qp_.engine().dma().source_for(packet, extents.all()), length}, packet.info->last,
        packet.psn());
  return Fault::kNone;
}

std::optional<Extent> Receiver::next_extent(uint32_t length) const {
  Extents extents;
  if (request_.header.shadow != 0 || !has_room_for(length) || !resolve_next(length, extents) ||
      extents.all().size() != 1) {
    return std::nullopt;
  }
  return extents.all().front();
}

Fault Receiver::fill(const MessageParts& parts) {
  uint32_t length = 0;
  for (const wire::Bytes part : parts) length += part.size();
  if (!has_room_for(length)) return Fault::kReceiveTooSmall;
  for (const wire::Bytes part : parts) {
    if (part.empty()) continue;
    Extents extents;
    if (!resolve_next(part.size(), extents)) return Fault::kReceiveKey;
    length -= part.size();
    place(extents, part, length == 0, {});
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
