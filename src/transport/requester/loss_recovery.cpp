#include "transport/requester/loss_recovery.h"

#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

/// Longer than a peer that has only lost its core is usually away.
constexpr Time kShortestStall = std::chrono::milliseconds(16);
constexpr uint8_t kUnlimitedRnrRetries = 7;

}  // namespace

/// The time by a clock that stops while the QP's memory is held, so that a hold spends no retries.
Time LossRecovery::own_time() const { return qp_.engine().now() - qp_.memory_hold().time_held(); }

void LossRecovery::start() {
  mode_ = Mode::kNormal;
  retries_ = rnr_retries_ = 0;
  has_gone_back_ = false;
  go_back();
}

void LossRecovery::join_window(std::shared_ptr<SendWindow> window) {
  release_window();
  window_ = std::move(window);
  if (window_) window_packets_ = window_->packets_per_qp();
}

void LossRecovery::release_window() {
  if (!window_) return;
  window_->leave_line(share_);
  window_->charge(share_, 0);
}

bool LossRecovery::begin_turn(bool wants_to_send) {
  if (!window_) return true;
  if (wants_to_send && mode_ == Mode::kNormal) return window_->admit(share_);
  window_->leave_line(share_);
  return true;
}

/// Ends a probe that has reached its end, and tells the shared window what the QP has in flight.
void LossRecovery::charge_window() {
  if (mode_ == Mode::kProbing && !(progress_.next_psn() < probe_end_)) mode_ = Mode::kNormal;
  if (!window_) return;
  const bool counts = mode_ != Mode::kStalled && qp_.state() != IBV_QPS_ERR;
  const wire::Psn end = mode_ == Mode::kProbing ? probe_end_ : progress_.next_psn();
  window_->charge(share_, counts ? end.since(progress_.unacknowledged) : 0);
}

void LossRecovery::note_new_packet() {
  if (timed_psn_) return;
  timed_psn_ = progress_.horizon;
  timed_since_ = own_time();
}

void LossRecovery::restart_timers() {
  deadline_ = check_at_ = kNever;
  if (!window_ || !awaits_answer()) return;
  const uint8_t code = qp_.attributes().timeout;
  waiting_since_ = own_time();
  window_->start_wait(share_);
  if (code != 0) deadline_ = waiting_since_ + ack_timeout(code);
  if (mode_ != Mode::kStalled) check_at_ = waiting_since_ + window_->answer_time();
  wake_for_timers();
}

void LossRecovery::wake_for_timers() {
  const Time first = std::min(deadline_, check_at_);
  if (first != kNever) qp_.engine().wake_by(qp_, first + qp_.memory_hold().time_held());
}

void LossRecovery::note_progress(uint32_t packets) {
  retries_ = rnr_retries_ = 0;
  has_gone_back_ = false;
  if (mode_ != Mode::kProbing) mode_ = Mode::kNormal;
  if (timed_psn_ && *timed_psn_ < progress_.unacknowledged) {
    window_->note_round_trip(own_time() - timed_since_);
    timed_psn_.reset();
  }
  window_->note_delivery(packets, qp_.engine().now());
  charge_window();
  restart_timers();
}

void LossRecovery::handle_gap(Counter reason) {
  if (has_gone_back_) return qp_.count(Counter::kDropStaleResponse);
  qp_.count(reason);
  retry();
}

void LossRecovery::handle_rnr_nak(uint8_t timer_code) {
  qp_.count(Counter::kRnrNakReceived);
  if (mode_ == Mode::kRnrWait) return;
  const uint8_t allowed = qp_.attributes().rnr_retry;
  if (allowed != kUnlimitedRnrRetries && rnr_retries_++ >= allowed) {
    return qp_.failures().fail_send(Fault::kRnrRetriesExhausted);
  }
  go_back();
  // The peer is alive, so a long wait for a receive does not add up the losses along the way.
  retries_ = 0;
  has_gone_back_ = true;
  mode_ = Mode::kRnrWait;
  deadline_ = own_time() + rnr_delay(timer_code);
  wake_for_timers();
}

void LossRecovery::handle_timeout() {
  const Time now = own_time();
  if (deadline_ > now) {
    if (check_at_ <= now) check_for_answer();
    return wake_for_timers();
  }
  deadline_ = kNever;
  if (mode_ == Mode::kRnrWait) {
    mode_ = Mode::kNormal;
    return qp_.engine().scheduler().schedule(qp_);
  }
  // No window keeps a modelled link's requests few, so a peer may take longer than the timeout to
  // answer those that were ahead.
  if (qp_.engine().modelled_link() && window_->is_queued(share_, qp_.engine().now())) {
    deadline_ = now + ack_timeout(qp_.attributes().timeout);
    return wake_for_timers();
  }
  qp_.count(Counter::kAckTimeout);
  mode_ = Mode::kStalled;
  retry();
}

/// No answer has come. The QP waits on if the peer is busy with other QPs' packets.
void LossRecovery::check_for_answer() {
  const Time now = own_time();
  const Time waited = now - waiting_since_;
  if (window_->is_queued(share_, qp_.engine().now())) {
    check_at_ = now + window_->answer_time();
  } else if (waited < std::max(kShortestStall, 4 * window_->answer_time())) {
    check_at_ = now + waited;
    if (deadline_ != kNever && window_->admit_probe(qp_.engine().now())) start_probe();
  } else {
    stall();
  }
}

void LossRecovery::start_probe() {
  qp_.count(Counter::kLossProbe);
  if (std::exchange(mode_, Mode::kProbing) != Mode::kProbing) probe_end_ = progress_.next_psn();
  progress_.rewind(qp_.send_queue());
  qp_.engine().scheduler().schedule(qp_);
}

void LossRecovery::stall() {
  check_at_ = kNever;
  if (std::exchange(mode_, Mode::kStalled) == Mode::kProbing) go_back();
  if (progress_.has_next_entry(qp_.send_queue(), qp_.state()))
    qp_.engine().scheduler().schedule(qp_);
  charge_window();
}

void LossRecovery::retry() {
  if (retries_++ >= qp_.attributes().retry_cnt)
    return qp_.failures().fail_send(Fault::kRetriesExhausted);
  window_->note_loss(qp_.engine().now());
  go_back();
  has_gone_back_ = true;
  qp_.engine().scheduler().schedule(qp_);
}

void LossRecovery::go_back() {
  progress_.rewind(qp_.send_queue());
  if (mode_ == Mode::kProbing) mode_ = Mode::kNormal;
  timed_psn_.reset();
  check_at_ = kNever;
  if (mode_ != Mode::kRnrWait) deadline_ = kNever;
  charge_window();
}

}  // namespace urnic::transport
