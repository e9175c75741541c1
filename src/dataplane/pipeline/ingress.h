// A lane's receiving side: where each frame goes, and the counter for each that goes nowhere.
//
//   link, or the device itself -> faults -> flow rules -> a QP | an overlay | the control thread
#pragma once

#include <vector>

#include "dataplane/pipeline/dispatcher.h"
#include "dataplane/pipeline/fault_stage.h"

namespace urnic::dataplane {

class Ingress {
 public:
  Ingress(LaneState& lane, Dispatcher& dispatcher);
  Ingress(const Ingress&) = delete;
  Ingress& operator=(const Ingress&) = delete;
  ~Ingress();

  /// Takes a frame that is yet to meet the fault rules. The next poll() steers it.
  void admit(const Frame& frame);
  /// False if there was nothing to receive.
  bool poll() { return !is_idle() && receive(); }
  [[nodiscard]] Time next_deadline(Time now) const;
  /// Of the frames that are yet to be steered.
  void copy_lent_payloads();

 private:
  /// A frame that is being steered.
  struct Arrival {
    const Frame& frame;
    const wire::Packet& packet;
  };

  /// A real port never counts as idle, since only its driver knows.
  [[nodiscard]] bool is_idle() const {
    return (queue_ == nullptr || (queue_->frames != nullptr && queue_->frames->empty())) &&
           lane_.looped.empty() && arrivals_.empty() && !faults_.holds_frames() && !is_paused_ &&
           dispatcher_.is_idle();
  }
  bool receive();
  [[nodiscard]] bool overlays_have_room() const;
  bool take_local_frames();
  unsigned take_from_link();
  [[gnu::noinline]] void admit_with_faults(const steering::FaultRules& rules, const Frame& frame);
  [[gnu::noinline]] bool steer_arrivals();
  void steer_runs();
  [[gnu::noinline]] void steer_by_rules(size_t most);
  [[gnu::noinline]] void steer_and_capture();
  void follow_verdict(steering::RuleReader& rules, Arrival arrival,
                      const steering::Verdict& verdict);
  // Each takes a frame that no rule has claimed, or says why it is not for this device.
  std::optional<transport::Counter> offer_to_device(Arrival arrival, uint32_t flow_tag);
  std::optional<transport::Counter> offer_to_transport(Arrival arrival, uint32_t flow_tag);
  [[gnu::noinline]] std::optional<transport::Counter> offer_to_host(const wire::Packet& packet);
  [[gnu::noinline]] void take_without_qp(const wire::Packet& packet);
  void send_to_control(HostNote note, const wire::Packet& packet);

  LaneState& lane_;
  Dispatcher& dispatcher_;
  const Link::ReceiveQueue* queue_;  ///< null if the link has none for this lcore
  FaultStage faults_{lane_, false};
  // They are not on the stack, since a thread that takes over must find them.
  std::vector<Frame> arrivals_;
  size_t next_arrival_ = 0;
  bool is_paused_ = false;  ///< frames were left waiting, for want of room where they are bound
};

}  // namespace urnic::dataplane
