#include "dataplane/control/host_queues.h"

namespace urnic::dataplane {

bool HostInbox::push(const HostNote& note, wire::Bytes bytes) {
  const bool is_optional = note.kind == HostPacket::kOther || note.kind == HostPacket::kEchoRequest;
  if (!ring_.push(note, bytes, is_optional)) return false;
  control_.wake();
  return true;
}

bool HostOutbox::try_push(wire::Bytes frame) {
  if (frames_left_ == 0 || !ring_.push({}, frame)) return false;
  --frames_left_;
  lcore_.wake();
  return true;
}

bool HostOutbox::send(wire::Bytes frame) {
  if (backlog_.empty() && try_push(frame)) return true;
  if (backlog_bytes_ + frame.size() > kMaxBacklogBytes) return false;
  backlog_.emplace_back(frame.begin(), frame.end());
  backlog_bytes_ += frame.size();
  control_.wake();
  return true;
}

void HostOutbox::send_backlog() {
  frames_left_ = kFramesPerRound;
  for (; has_backlog() && try_push(backlog_.front()); backlog_.pop_front()) {
    backlog_bytes_ -= backlog_.front().size();
  }
}

}  // namespace urnic::dataplane
