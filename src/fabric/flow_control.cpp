#include "fabric/flow_control.h"

#include <algorithm>
#include <cmath>

namespace urnic::fabric {
namespace {

constexpr uint16_t kLongestPause = UINT16_MAX;

struct PauseFrame {
  wire::EthernetHeader ethernet;
  wire::PriorityPause pause;
  std::array<uint8_t, 26> padding;
};
static_assert(sizeof(PauseFrame) == 60);

Time duration_of(uint16_t quanta, double rate_gbps) {
  return Time(std::llround(8.0 * wire::PriorityPause::kQuantumBytes * quanta / rate_gbps));
}

}  // namespace

void PauseSender::pause(unsigned priority) {
  pausing_ |= wire::set_of(priority);
  frame_due_ = {};
}

void PauseSender::resume(unsigned priority) {
  pausing_ &= ~wire::set_of(priority);
  to_resume_ |= wire::set_of(priority);
  frame_due_ = {};
}

void PauseSender::renew() {
  if (is_pausing()) frame_due_ = {};
}

PacketPointer PauseSender::make_frame(PacketPool& pool, const wire::MacAddress& source, Time now,
                                      double rate_gbps) {
  PauseFrame frame{
      .ethernet = {wire::kPauseDestination, source, wire::Be16(wire::kEtherTypeMacControl)},
      .pause = {wire::Be16(wire::PriorityPause::kOpcode), wire::Be16(pausing_ | to_resume_)}};
  for (unsigned priority = 0; priority < wire::kPriorities; ++priority) {
    if (is_pausing(priority)) frame.pause.quanta[priority].set(kLongestPause);
  }
  to_resume_ = 0;
  frame_due_ = is_pausing() ? now + duration_of(kLongestPause, rate_gbps) / 2 : kNever;

  PacketPointer packet = pool.make(sizeof(frame));
  std::ranges::copy(wire::bytes_of(frame), packet->bytes().begin());
  packet->is_pause = true;
  return packet;
}

bool PauseReceiver::handle_frame(wire::Bytes frame, wire::PrioritySet lossless, Time now,
                                 double rate_gbps) {
  const auto* ethernet = wire::take<wire::EthernetHeader>(frame);
  const auto* pause = wire::take<wire::PriorityPause>(frame);
  if (pause == nullptr || ethernet->ether_type.get() != wire::kEtherTypeMacControl ||
      pause->opcode.get() != wire::PriorityPause::kOpcode) {
    return false;
  }
  bool asks_for_pause = false;
  for (unsigned priority = 0; priority < wire::kPriorities; ++priority) {
    if ((pause->priorities.get() & wire::set_of(priority)) == 0) continue;
    const uint16_t quanta = pause->quanta[priority].get();
    asks_for_pause |= quanta != 0;
    if ((lossless & wire::set_of(priority)) == 0) continue;
    paused_until_[priority] = now + duration_of(quanta, rate_gbps);
  }
  expire(now);
  return asks_for_pause;
}

void PauseReceiver::expire(Time now) {
  time_paused_ = time_paused(now);
  counted_until_ = now;
  paused_ = 0;
  next_expiry_ = kNever;
  for (unsigned priority = 0; priority < wire::kPriorities; ++priority) {
    if (paused_until_[priority] <= now) continue;
    paused_ |= wire::set_of(priority);
    next_expiry_ = std::min(next_expiry_, paused_until_[priority]);
  }
}

void PauseReceiver::resume_all(Time now) {
  paused_until_ = {};
  expire(now);
}

}  // namespace urnic::fabric
