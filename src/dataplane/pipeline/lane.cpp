#include "dataplane/pipeline/lane.h"

namespace urnic::dataplane {

OverlayQueue& Lane::add_overlay(uint32_t vni, const Mempool& pool) {
  Underlay& underlay = *this;
  return *(state_.overlays[vni] = std::make_unique<OverlayQueue>(vni, underlay, pool));
}

void Lane::take_handover(const Handover& handover) {
  if (handover.steered_by != SteeredBy::kNothingYet) return dispatcher_.take_handover(handover);
  ingress_.admit(
      {.buffer = handover.buffer, .is_local = handover.is_local, .is_looped = handover.is_looped});
}

bool Lane::poll(Time now) {
  transport::Engine& engine = state_.engine;
  // A thread that was suspended comes back with an old time.
  engine.set_time(std::max(now, engine.now()));
  // Receiving comes first, so that an ACK which has been waiting beats its timer.
  bool busy = ingress_.poll();
  engine.handle_timeouts();
  busy |= egress_.poll();
  // For the copies that egress rules have made.
  return dispatcher_.finish() || busy;
}

Time Lane::next_deadline(Time now) const {
  return std::min(
      {state_.engine.next_deadline(), ingress_.next_deadline(now), egress_.next_deadline(now)});
}

std::function<void()> Lane::suspend() {
  struct Suspended {
    transport::Engine::Burst engine;
    Dispatcher::Burst dispatcher;
    std::unique_ptr<Egress::Spares> spares;
  };
  const auto work = std::make_shared<Suspended>(
      Suspended{state_.engine.suspend_burst(), dispatcher_.suspend(), egress_.suspend()});
  return [this, work] {
    // The lcore may have slept since its last pass, and the hold is to count all of that time.
    state_.engine.set_time(std::max(read_clock(), state_.engine.now()));
    state_.engine.resume_burst(std::move(work->engine));
    dispatcher_.resume(std::move(work->dispatcher));
    egress_.resume(std::move(work->spares));
  };
}

bool Lane::report(uint32_t vni, const StationReport& report) {
  return state_.wiring.to_control.push({.device = state_.wiring.device, .vni = vni},
                                       wire::bytes_of(report));
}

bool HandoverReceiver::poll(Time now) {
  return end_.receive([&](const Handover& handover) {
    transport::Engine& engine = lanes_[handover.device]->engine();
    engine.set_time(std::max(now, engine.now()));
    lanes_[handover.device]->take_handover(handover);
  });
}

}  // namespace urnic::dataplane
