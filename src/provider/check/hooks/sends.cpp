// The checked variants of ibv_post_send and of the ibv_wr_* interface. Both build their entries as
// usual, and the ledger reads those before the daemon can.

#include "provider/check/hooks/hooks.h"
#include "provider/datapath/entry_points.h"

namespace urnic::provider::check {
namespace {

const ibv_qp_ex& plain_builders() {
  static const ibv_qp_ex plain = [] {
    ibv_qp_ex table{};
    install_wr_builders(table, IBV_QPT_RC, 0);
    return table;
  }();
  return plain;
}

/// A post to a QP that takes sends, and so has a ledger. It needs the send queue's lock.
class CheckedPost {
 public:
  explicit CheckedPost(Qp& qp) : qp_(qp) {}

  template <typename Body>
  void with_ledger(const Body& body) const {
    const std::scoped_lock lock(checker_.mutex);
    body(*checker_.ledgers.find_sends(qp_), stack_);
  }

  /// Enters and publishes what was built, and lets go of the send queue's lock.
  void finish() const {
    with_ledger([](SendLedger& ledger, const Stack* stack) { ledger.admit_unpublished(stack); });
    if (!checker_.held_sends || !qp_.sends->has_unpublished()) return qp_.finish_posting();
    checker_.held_sends->hold(qp_, qp_.sends->publish_later(), stack_);
    qp_.sends->lock.unlock();
  }

 private:
  Qp& qp_;
  Checker& checker_ = *Checker::find();
  const Stack* stack_ = checker_.stacks.capture();
};

template <typename Piece>
void note_inline_data(SendLedger& ledger, uint32_t index, uint64_t wr_id,
                      std::span<const Piece> pieces, const Stack* stack) {
  size_t length = 0;
  for (const Piece& piece : pieces) {
    // NOLINTNEXTLINE(google-readability-casting): the address is a pointer or an integer.
    const auto start = (uintptr_t)piece.addr;
    ledger.note_inline(index, {start, start + piece.length});
    length += piece.length;
  }
  ledger.check_inline(length, wr_id, stack);
}

/// Whether the request has more to check than its entry will show.
bool needs_early_check(const Qp& qp, const ibv_send_wr& request) {
  return abi::work_opcode(request.opcode).buffers != abi::WorkOpcode::Buffers::kNone &&
         request.num_sge > 0 &&
         ((request.send_flags & IBV_SEND_INLINE) != 0 ||
          std::cmp_greater(request.num_sge, qp.stated_cap.max_send_sge));
}

void check_early(const CheckedPost& post, const ibv_send_wr& request, uint32_t index) {
  const bool is_inline =
      (request.send_flags & IBV_SEND_INLINE) != 0 &&
      abi::work_opcode(request.opcode).buffers == abi::WorkOpcode::Buffers::kSource;
  post.with_ledger([&](SendLedger& ledger, const Stack* stack) {
    const std::span<const ibv_sge> list(request.sg_list, request.num_sge);
    if (is_inline) note_inline_data(ledger, index, request.wr_id, list, stack);
    ledger.check_list(list.size(), request.wr_id, stack);
  });
}

template <ibv_mw_type kWindowType>
int post_checked(ibv_qp* verbs, ibv_send_wr* request, ibv_send_wr** bad_request) {
  Qp& qp = Qp::of(verbs);
  int error = qp.send_error();
  if (error == 0) {
    const CheckedPost post(qp);
    qp.sends->lock.lock();
    uint32_t index = qp.sends->next_index();
    // A list that never ends is refused when the queue is full.
    const uint32_t end = index + qp.cap.max_send_wr;
    for (const ibv_send_wr* next = request; next != nullptr && index != end;
         next = next->next, ++index) {
      if (needs_early_check(qp, *next)) check_early(post, *next, index);
    }
    error = build_requests(qp, request, kWindowType);
    if (error == ENOMEM && qp.sends->is_full()) {
      post.with_ledger([&](SendLedger& ledger, const Stack* stack) {
        ledger.report_full(request->wr_id, stack);
      });
    }
    post.finish();
  }
  if (error != 0) *bad_request = request;
  return error;
}

int bind_checked(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  return bind_by_posting(post_checked<IBV_MW_TYPE_1>, qp, window, bind);
}

/// Whether the batch has an entry that an ibv_wr_set_* call can add to.
bool can_amend(const Qp& qp) { return qp.batch_error == 0 && qp.sends->has_unpublished(); }

void set_inline_list_checked(ibv_qp_ex* verbs, size_t count, const ibv_data_buf* buffers) {
  if (Qp& qp = Qp::of(verbs); can_amend(qp)) {
    CheckedPost(qp).with_ledger([&](SendLedger& ledger, const Stack* stack) {
      note_inline_data(ledger, qp.sends->next_index() - 1, qp.wr_id, std::span(buffers, count),
                       stack);
    });
  }
  plain_builders().wr_set_inline_data_list(verbs, count, buffers);
}

void set_inline_checked(ibv_qp_ex* verbs, void* address, size_t length) {
  const ibv_data_buf buffer{address, length};
  set_inline_list_checked(verbs, 1, &buffer);
}

void set_sge_list_checked(ibv_qp_ex* verbs, size_t count, const ibv_sge* list) {
  if (Qp& qp = Qp::of(verbs); can_amend(qp) && count > qp.stated_cap.max_send_sge) {
    CheckedPost(qp).with_ledger(
        [&](SendLedger& ledger, const Stack* stack) { ledger.check_list(count, qp.wr_id, stack); });
  }
  plain_builders().wr_set_sge_list(verbs, count, list);
}

void abort_checked(ibv_qp_ex* verbs) {
  Qp& qp = Qp::of(verbs);
  if (qp.is_inherited()) return plain_builders().wr_abort(verbs);
  qp.sends->drop_unpublished();
  CheckedPost(qp).finish();
}

int complete_checked(ibv_qp_ex* verbs) {
  Qp& qp = Qp::of(verbs);
  if (qp.is_inherited()) return plain_builders().wr_complete(verbs);
  const int error = qp.batch_error;
  const CheckedPost post(qp);
  if (error == ENOMEM && qp.sends->is_full()) {
    post.with_ledger(
        [&](SendLedger& ledger, const Stack* stack) { ledger.report_full(qp.wr_id, stack); });
  }
  if (error != 0) qp.sends->drop_unpublished();
  post.finish();
  return error;
}

}  // namespace

void install_checked_sends(verbs_context& verbs) {
  verbs.context.ops.post_send = post_checked<IBV_MW_TYPE_2>;
  verbs.context.ops.bind_mw = bind_checked;
}

void install_checked_builders(ibv_qp_ex& qp) {
  qp.wr_complete = complete_checked;
  qp.wr_abort = abort_checked;
  qp.wr_set_inline_data = set_inline_checked;
  qp.wr_set_inline_data_list = set_inline_list_checked;
  qp.wr_set_sge_list = set_sge_list_checked;
}

}  // namespace urnic::provider::check
