#include "transport/engine/completion_stage.h"

#include <algorithm>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

constexpr size_t kUsualCompletions = 1024;
constexpr size_t kUsualEvents = 256;

void report_overrun(QueuePair& qp, CompletionQueue& cq) {
  const Evidence evidence{.allowed = cq.occupancy().depth};
  const bool is_first_overflow = cq.take_unreported_overrun();
  // A QP that has already stopped can overflow a CQ too, with its flushes.
  if (is_first_overflow && qp.state() == IBV_QPS_ERR) {
    qp.engine().incidents().record({Fault::kCqOverrun, false, qp.sketch(), evidence});
  }
  qp.fail(Fault::kCqOverrun, evidence);
  // Last, because the program asks for the reason as soon as it reads the event.
  if (is_first_overflow) cq.setup().events.raise(IBV_EVENT_CQ_ERR);
}

}  // namespace

CompletionStage::CompletionStage() {
  staged_.reserve(kUsualCompletions);
  events_.reserve(kUsualEvents);
}

StagedCompletion& CompletionStage::add(QueuePair& qp, CompletionQueue& cq, Time now) {
  StagedCompletion& staged = staged_.emplace_back();
  staged.cq = &cq;
  staged.qp = &qp;
  staged.completion.qp_number = value_of(qp.number());
  staged.completion.timestamp = now.count();
  return staged;
}

void CompletionStage::handle_failed_copy(const FailedCopy& copy, std::span<TxBatch::Frame> frames) {
  for (size_t i = copy.frame; i < frames.size(); ++i) {
    if (frames[i].sender == copy.qp) frames[i].length = 0;
  }
  copy.qp->failures().handle_failed_copy(copy, revoke_completions(copy));
}

/// Turns the completions that were staged on the strength of a failed copy into errors. True if
/// the work request at fault was among them.
bool CompletionStage::revoke_completions(const Origin& origin) {
  bool blamed = false;
  for (StagedCompletion& staged : std::span(staged_).subspan(origin.completions_before)) {
    if (staged.qp != origin.qp || staged.is_receive != origin.is_responder()) continue;
    Fault fault = Fault::kNone;
    if (!blamed && origin.role != Origin::Role::kTargetData) {
      fault = staged.is_receive ? Fault::kReceiveMemory : Fault::kLocalMemory;
      blamed = true;
    }
    staged.completion.status = info_of(fault).status;
    staged.completion.vendor_error = static_cast<uint8_t>(fault);
    staged.completion.has_explanation = fault != Fault::kNone ? 1 : 0;
    staged.silent = false;
  }
  return blamed;
}

/// The work has had its effect. Only its completion says otherwise, and the QP then stops.
void CompletionStage::apply_forced_status(DeviceTables& tables) {
  DeviceTables::ForcedStatus wanted = tables.forced_status.load();
  const auto victim = std::ranges::find_if(staged_, [&](const StagedCompletion& staged) {
    return !staged.silent && staged.completion.status == IBV_WC_SUCCESS &&
           (wanted.qp == wire::Qpn{} || wanted.qp == staged.qp->number());
  });
  if (victim == staged_.end() || wanted.status == IBV_WC_SUCCESS ||
      !tables.forced_status.compare_exchange_strong(wanted, {})) {
    return;
  }
  QueuePair& qp = *victim->qp;
  for (StagedCompletion& staged : std::span(victim, staged_.end())) {
    if (staged.qp != &qp) continue;
    staged.completion.status = IBV_WC_WR_FLUSH_ERR;
    staged.silent = false;
  }
  victim->completion.status = wanted.status;
  victim->completion.vendor_error = static_cast<uint8_t>(Fault::kForcedStatus);
  victim->completion.has_explanation = 1;
  qp.fail(Fault::kForcedStatus, {.wr_id = victim->completion.wr_id, .actual = wanted.status});
}

void CompletionStage::publish(Counters& counters, DeviceTables& tables,
                              const std::function<void()>& before_errors) {
  if (tables.forced_status.load(std::memory_order_relaxed).status != IBV_WC_SUCCESS) [[unlikely]] {
    apply_forced_status(tables);
  }
  CompletionQueue* current = nullptr;
  bool has_errors = false;
  // By index, because an overrun stages the flush of its queue pair.
  for (size_t i = 0; i < staged_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    const StagedCompletion& staged = staged_[i];
    if (staged.silent) continue;
    if (staged.completion.status != IBV_WC_SUCCESS) [[unlikely]] {
      if (!std::exchange(has_errors, true) && before_errors) before_errors();
      counters.add(staged.is_receive ? Counter::kResponderError : Counter::kRequesterError);
    }
    if (current != nullptr && current != staged.cq) current->announce();
    current = staged.cq;
    if (!current->push(staged.completion, staged.solicited)) {
      report_overrun(*staged.qp, *current);
    }
  }
  if (current != nullptr) current->announce();
  staged_.clear();
  for (const auto& [qp, type] : events_) {
    for (const Notifier& listener : qp->listeners()) listener.raise(type);
  }
  events_.clear();
}

}  // namespace urnic::transport
