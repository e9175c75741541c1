#include "transport/requester/send_window.h"

#include "transport/queue_pair.h"

namespace urnic::transport {

bool SendWindow::admit_from_line(Share& share) {
  line_.add(share.place_in_line_);
  if (!has_room() || &line_.front() != &share.place_in_line_) return false;
  share.place_in_line_.unlink();
  return true;
}

void SendWindow::leave_line(Share& share) {
  if (!share.place_in_line_.is_linked()) return;
  share.place_in_line_.unlink();
  call_next();
}

void SendWindow::charge(Share& share, uint32_t packets) {
  if (packets < share.packets_) departed_ += share.packets_ - packets;
  packets_ += packets - share.packets_;
  share.packets_ = packets;
  call_next();
}

bool SendWindow::admit_probe(Time now) {
  if (now >= probes_end_at_ || !round_trip_ || unanswered_probes_ == kMaxUnansweredProbes)
    return false;
  ++unanswered_probes_;
  return true;
}

void SendWindow::call_next() {
  if (line_.empty() || !has_room()) return;
  QueuePair& next = line_.front().qp;
  next.engine().scheduler().schedule(next);
}

void SendWindow::note_delivery(uint32_t packets, Time now) {
  steps_ = std::min(steps_ + packets, max_steps_);
  heard_at_ = now;
  unanswered_probes_ = 0;
}

void SendWindow::note_loss(Time now) {
  probes_end_at_ = now + kLossMemory;
  // Losses among packets that were in flight together have one cause.
  if (departed_ < next_cut_) return;
  next_cut_ = departed_ + packets_;
  // A window far wider than what was in flight would be no smaller in effect for being halved.
  steps_ = std::min(steps_, std::max(packets_, kMaxPackets) * kPacketsPerStep);
  steps_ = std::max(steps_ / 2, kMinPackets * kPacketsPerStep);
}

void SendWindow::note_round_trip(Time sample) {
  round_trip_ = round_trip_ ? *round_trip_ + (sample - *round_trip_) / 8 : sample;
}

}  // namespace urnic::transport
