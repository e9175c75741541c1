#include "transport/qp/sender.h"

#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {

bool Sender::resolve_payload(const SendRequest& request, uint32_t offset, uint32_t length,
                             Extents& extents) const {
  return request.inline_data != nullptr ||
         qp_.engine().keys().resolve_local(*qp_.pd(), request.list, offset, length, 0, extents);
}

void Sender::gather_payload(const SendRequest& request, const Part& part, const Extents& extents,
                            uint8_t* payload, TxBatch& batch) {
  if (request.inline_data != nullptr) {
    std::memcpy(payload, request.inline_data + part.offset, part.length);
    return;
  }
  if (extents.all().size() == 1) return read_payload(part, extents.all().front(), payload, batch);
  Engine& engine = qp_.engine();
  const Origin origin =
      engine.origin(qp_, Origin::Role::kRequestData, part.entry, batch.size() - 1);
  for (const Extent& extent : extents.all()) {
    engine.dma().read(extent, payload, origin);
    payload += extent.length;
  }
}

void Sender::read_payload(const Part& part, const Extent& source, uint8_t* payload,
                          TxBatch& batch) {
  Engine& engine = qp_.engine();
  if (engine.defer_payload(batch, source, payload, part.may_lend)) return;
  engine.dma().read(source, payload,
                    engine.origin(qp_, Origin::Role::kRequestData, part.entry, batch.size() - 1));
}

StagedCompletion& Sender::stage(const abi::ControlSegment& control) {
  StagedCompletion& staged =
      qp_.engine().completions().add(qp_, *qp_.setup().send_cq, qp_.engine().now());
  abi::Completion& completion = staged.completion;
  completion.wr_id = control.wr_id;
  completion.cookie = qp_.setup().send_cookie;
  completion.entry_index = queue_.head().entry;
  completion.opcode = kind_of(control.opcode).completion;
  completion.byte_length = control.length;
  return staged;
}

void Sender::complete(const abi::ControlSegment& control) {
  const bool signalled = qp_.setup().signal_all || (control.flags & IBV_SEND_SIGNALED) != 0;
  if (signalled) qp_.setup().send_cq->expect();
  // If its own copy or an earlier request's turns out to fail, it needs an error completion.
  if (signalled || !qp_.engine().dma().is_settled()) stage(control).silent = !signalled;
  queue_.pop(control);
  if (qp_.attributes().sq_draining != 0) [[unlikely]]
    qp_.announce_if_drained();
}

bool Sender::completes_silently() const {
  return !qp_.setup().signal_all && qp_.engine().dma().is_settled() &&
         qp_.attributes().sq_draining == 0;
}

void Sender::abort(Fault fault) {
  if (!queue_.has(queue_.head().entry)) return;
  const abi::ControlSegment control = queue_.control_at(queue_.head());
  abi::Completion& completion = stage(control).completion;
  completion.status = info_of(fault).status;
  completion.vendor_error = static_cast<uint8_t>(fault);
  completion.has_explanation = std::exchange(flags_next_error_, false) ? 1 : 0;
  if (fault == Fault::kNone) qp_.count(Counter::kRequesterFlush);
  queue_.pop(control);
}

void Sender::flush() {
  for (uint32_t i = 0; i < abi::kMaxWorkRequests && queue_.has(queue_.head().entry); ++i) {
    abort(Fault::kNone);
  }
}

}  // namespace urnic::transport
