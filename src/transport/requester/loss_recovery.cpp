// The part of the requester that deals with silence. Three things happen as it lasts:
//
//   1. Probes, at doubling intervals from a little more than a round trip. They are duplicates that
//      draw an answer from any responder, and spend no retry.
//   2. The QP is taken for stalled, and gives up its part of the shared window.
//   3. The ACK timeout, which spends a retry.

#include <utility>

#include "transport/queue_pair.h"
#include "transport/requester/requester.h"

namespace urnic::transport {
namespace {

/// Longer than a peer that has only lost its core is usually away.
constexpr Time kShortestStall = std::chrono::milliseconds(16);

}  // namespace

void Requester::start_waiting() {
  deadline_ = check_at_ = kNever;
  if (!window_ || (in_flight() == 0 && !probe_end_)) return;
  const uint8_t code = qp_.attributes().timeout;
  waiting_since_ = qp_.own_time();
  window_->start_wait(share_);
  if (code != 0) deadline_ = waiting_since_ + ack_timeout(code);
  if (!stalled_) check_at_ = waiting_since_ + window_->answer_time();
  set_alarm();
}

void Requester::set_alarm() {
  const Time first = std::min(deadline_, check_at_);
  if (first != kNever) qp_.wake_by_own_time(first);
}

void Requester::handle_timeout() {
  const Time now = qp_.own_time();
  if (deadline_ > now) {
    if (check_at_ <= now) check_silence();
    return set_alarm();
  }
  deadline_ = kNever;
  if (std::exchange(rnr_waiting_, false)) return qp_.engine().schedule(qp_);
  qp_.count(Counter::kAckTimeout);
  stalled_ = true;
  retry();
}

void Requester::check_silence() {
  const Time now = qp_.own_time();
  const Time silence = now - waiting_since_;
  if (window_->is_queued(share_, qp_.engine().now())) {
    check_at_ = now + window_->answer_time();
  } else if (silence < std::max(kShortestStall, 4 * window_->answer_time())) {
    check_at_ = now + silence;
    if (deadline_ != kNever && window_->admit_probe()) probe();
  } else {
    check_at_ = kNever;
    stalled_ = true;
    if (probe_end_) go_back();
    if (has_entry_to_send()) qp_.engine().schedule(qp_);
    update_share();
  }
}

/// Passes over what is in flight again, but of SENDs and WRITEs resends only the oldest packet and
/// the newest. The oldest repairs a lost ACK or NAK, and the newest draws a NAK for any gap.
void Requester::probe() {
  qp_.count(Counter::kLossProbe);
  if (!probe_end_) probe_end_ = next_psn();
  rewind();
  qp_.engine().schedule(qp_);
}

}  // namespace urnic::transport
