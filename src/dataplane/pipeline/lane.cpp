#include "dataplane/pipeline/lane.h"

#include "dataplane/links/unfinished_frame.h"

namespace urnic::dataplane {

Lane::Lane(const LaneState::Wiring& wiring, const transport::Port& port)
    : state_(wiring, port, *this, [this] { copy_lent_payloads(); }) {
  wiring.link.set_reader(state_.lcore, *this);
}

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
  const bool has_sent = egress_.poll();
  // For the copies that egress rules have made.
  busy |= dispatcher_.finish();
  if (has_sent) deliver_sent_frames(now);
  return busy || has_sent;
}

void Lane::read_link(Time now) {
  state_.engine.set_time(std::max(now, state_.engine.now()));
  ingress_.poll();
}

void Lane::deliver_sent_frames(Time now) {
  if (!state_.looped.empty()) {
    ingress_.poll();
    dataplane::copy_lent_payloads(state_.looped.all());
  }
  state_.wiring.link.deliver(state_.lcore, now);
}

/// Another lane has no lent payloads while this one runs, since each delivers what it has sent.
void Lane::copy_lent_payloads() {
  egress_.copy_lent_payloads();
  dataplane::copy_lent_payloads(state_.looped.all());
  state_.wiring.link.copy_lent_payloads(state_.lcore);
  ingress_.copy_lent_payloads();
  dispatcher_.copy_lent_payloads();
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
  copy_lent_payloads();
  const auto work = std::make_shared<Suspended>(
      Suspended{state_.engine.suspend_burst(), dispatcher_.suspend(), egress_.suspend()});
  return [this, work] {
    // The lcore may have slept since its last pass, and the hold is to count all of that time.
    state_.engine.set_time(std::max(state_.wiring.link.read_clock(), state_.engine.now()));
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
