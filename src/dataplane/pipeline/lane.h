// One lcore's share of one device: its queues on the link, the engine for its queue pairs, and the
// stages between them. Every lcore has a lane of every device, and all lanes do the same.
//
//   link -> Ingress -> Dispatcher -> engine -> Egress -> link
//                          `-> a ring to the lane that has the frame's QP
#pragma once

#include "dataplane/lcore/takeover.h"
#include "dataplane/pipeline/egress.h"
#include "dataplane/pipeline/ingress.h"

namespace urnic::dataplane {

class Lane final : public Task, transport::BlockingWatch, Suspendable, LinkReader, Underlay {
 public:
  Lane(const LaneState::Wiring& wiring, const transport::Port& port);

  /// Before the lcore starts. `pool` is the overlay device's.
  OverlayQueue& add_overlay(uint32_t vni, const Mempool& pool);

  // For the lane's lcore, or a call to it.

  LaneState& state() { return state_; }
  transport::Engine& engine() { return state_.engine; }
  /// The empty buffers that it keeps ready.
  [[nodiscard]] unsigned spare_buffers() const { return egress_.spare_buffers(); }
  /// The next poll() carries on with the frame.
  void take_handover(const Handover& handover);

  /// Receives, runs the timers, and sends a burst. What it sends to this lcore's lanes, they
  /// receive at once.
  bool poll(Time now) override;
  [[nodiscard]] Time next_deadline(Time now) const override;

 private:
  void enter() override { state_.wiring.lcore.takeover().enter(*this); }
  void leave() override { state_.wiring.lcore.takeover().leave(); }
  std::function<void()> suspend() override;
  void read_link(Time now) override;
  void deliver_sent_frames(Time now);
  void copy_lent_payloads();

  [[nodiscard]] const transport::Port& port() const override { return state_.engine.port(); }
  [[nodiscard]] Time now() const override { return state_.engine.now(); }
  [[nodiscard]] bool has_room_to_send() const override { return egress_.has_room(); }
  void send_frame(std::initializer_list<wire::Bytes> parts, bool wants_checksums) override {
    egress_.send_frame(parts, wants_checksums);
  }
  bool report(uint32_t vni, const StationReport& report) override;

  LaneState state_;
  Dispatcher dispatcher_{state_};
  Ingress ingress_{state_, dispatcher_};
  Egress egress_{state_, dispatcher_};
};

/// Gives an lcore's lanes the frames that other lcores have handed over. It comes before them.
class HandoverReceiver final : public Task {
 public:
  /// `lanes` has the lcore's lane of each device.
  HandoverReceiver(Mesh<Handover>::End& end, std::vector<Lane*> lanes)
      : end_(end), lanes_(std::move(lanes)) {}

  bool poll(Time now) override;
  [[nodiscard]] Time next_deadline(Time now) const override {
    return end_.has_arrivals() ? now : transport::kNever;
  }

 private:
  Mesh<Handover>::End& end_;
  std::vector<Lane*> lanes_;
};

}  // namespace urnic::dataplane
