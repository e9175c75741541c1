// One RDMA device: a link, and the path that frames take between it and the transport.
//
//   link -> faults -> flow rules -> a QP's lane | QP1 | an overlay | ARP, NDP, ping | the tap
//   lanes -> faults -> egress rules -> link, or back to the top if the frame is for this device
//
// Everything here belongs to the first lcore.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "dataplane/capture/captures.h"
#include "dataplane/links/overlay.h"
#include "dataplane/netstack/host_stack.h"
#include "dataplane/netstack/qp1.h"
#include "dataplane/netstack/tap.h"
#include "dataplane/pipeline/delay_line.h"
#include "dataplane/pipeline/lane.h"

namespace urnic::dataplane {

class Device {
 public:
  using Time = transport::Time;

  /// The most buffers that a device holds, apart from those of its lanes and its link.
  static constexpr unsigned kBuffers = 12 * kBurst;

  /// `settings` has the link's MAC and MTU.
  Device(config::DeviceSettings settings, std::unique_ptr<Link> link, Mempool& pool,
         Lcores& lcores);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  // These two never change, so any thread may read them. The engine's port has the current
  // addresses and MTU.
  [[nodiscard]] const config::DeviceSettings& settings() const { return settings_; }
  [[nodiscard]] const Link::Traits& link() const { return link_->traits(); }

  Lane& lane(unsigned lcore) { return *lanes_[lcore]; }
  /// The first lcore's, through which the tables of all of them can be read.
  [[nodiscard]] transport::Engine& engine() const { return engine_; }
  Lcores& lcores() { return lcores_; }
  /// Other devices may share it.
  [[nodiscard]] const Mempool& pool() const { return pool_; }
  steering::FlowTable& flows() { return flows_; }
  Captures& captures() { return captures_; }
  HostStack& host() { return host_; }
  Management& management() { return management_; }
  /// Summed over the lanes, with the link's own losses.
  transport::Counters counters();

  /// Asks the link, and raises an event if the answer has changed.
  bool is_up();
  /// A port that is switched off is down, and drops frames both ways.
  void switch_port(bool on);
  [[nodiscard]] bool is_switched_on() const { return is_switched_on_; }
  /// These hear of the events that concern the whole device.
  std::vector<std::shared_ptr<transport::EventSink>>& listeners() { return listeners_; }
  void raise(ibv_event_type type) const;
  /// Takes on the addresses, routes, neighbours and MTU of `current`.
  void reconfigure(const config::DeviceSettings& current);

  /// Receives a burst, runs the timers and sends a burst. False if there was nothing to do.
  bool poll(Time now);
  /// When poll() must next be called, unless a frame or a doorbell comes first.
  [[nodiscard]] Time next_deadline() const;
  /// Brings the time of lanes that have slept up to date. Their lcores are paused.
  void wind_clocks(Time now);

  // For the overlays that this device carries.
  std::map<uint32_t, OverlayLink*>& overlays() { return overlays_; }
  [[nodiscard]] bool has_room_to_send() const { return outgoing_.size() < kBurst; }
  /// Sends a frame that no queue pair made.
  void send_frame(std::initializer_list<wire::Bytes> parts);

 private:
  /// A lane adds a burst only to an empty queue. The rest is for ARP, ICMP, QP1, floods and faults.
  static constexpr size_t kMaxOutgoing = size_t{3} * kBurst;

  /// A frame, and the buffer that it is in.
  struct Arrival {
    rte_mbuf* buffer;
    const wire::Packet& packet;
    uint32_t sender = 0;  ///< the QP of this device that sent it, if it was looped back
  };

  void count(transport::Counter counter, uint64_t amount = 1) {
    engine_.counters().add(counter, amount);
  }
  [[nodiscard]] std::span<const std::unique_ptr<Lane>> other_lanes() const {
    return std::span(lanes_).subspan(1);
  }
  void maintain_link();

  // device_receive.cpp
  bool receive();
  [[nodiscard]] bool can_take_burst() const;
  void receive_burst(std::span<rte_mbuf*> frames, bool is_looped);
  void admit(const Traveller& traveller);
  void finish_admitting();
  void record_casualties();
  void follow_verdict(const Arrival& arrival, const steering::Verdict& verdict);
  std::optional<transport::Counter> offer_to_device(const Arrival& arrival, uint32_t flow_tag);
  std::optional<transport::Counter> offer_to_transport(const Arrival& arrival, uint32_t flow_tag);
  std::optional<transport::Counter> offer_to_host(const wire::Packet& packet);
  void deliver(const Arrival& arrival, const steering::Verdict& verdict);
  [[nodiscard]] bool is_own_frame(const Arrival& arrival, const transport::QueuePair& qp) const;
  void pass_to(transport::QueuePair& qp, const Arrival& arrival,
               const steering::Delivery& delivery);
  /// Ends a burst of deliveries, after which their buffers may be let go.
  void settle();

  // device_send.cpp
  bool transmit();
  bool send_from_lane(unsigned index);
  bool send_from_tap();
  void emit(rte_mbuf* frame, bool hears_own_multicast);
  void depart(const Traveller& traveller);
  [[nodiscard]] bool passes_egress_rules(rte_mbuf* frame);
  bool flush_outgoing();

  // device_faults.cpp
  void run_gauntlet(Traveller traveller, bool is_sent);
  [[nodiscard]] std::optional<steering::FaultRules::Place> place_of(const rte_mbuf* frame,
                                                                    const wire::Headers& headers,
                                                                    bool is_sent) const;
  void scar(Traveller& traveller, transport::Counter fault);
  void damage(Traveller& traveller, const steering::FaultRules::Outcome& outcome);
  void hold_or_pass_on(Traveller traveller, bool is_sent,
                       const steering::FaultRules::Outcome& outcome);
  bool release_held(bool is_sent);
  void pass_on(const Traveller& traveller, bool is_sent);
  void drop(const Traveller& traveller, bool is_sent, transport::Counter reason);

  config::DeviceSettings settings_;
  std::unique_ptr<Link> link_;
  Mempool& pool_;
  Lcores& lcores_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  transport::Engine& engine_;
  steering::FlowTable flows_;
  Captures captures_{engine_.counters()};
  DelayLine held_sent_{pool_};
  DelayLine held_received_{pool_};
  HostStack host_;
  Management management_;
  std::optional<Tap> tap_;
  std::map<uint32_t, OverlayLink*> overlays_;  ///< by VNI
  std::vector<std::shared_ptr<transport::EventSink>> listeners_;
  mad::Timer link_timer_;
  bool is_switched_on_ = true;
  bool was_up_;

  std::vector<rte_mbuf*> outgoing_;
  std::vector<rte_mbuf*> looped_;
  std::vector<rte_mbuf*> replaying_;  ///< what was in `looped_`, while receiving it may add more
  std::vector<rte_mbuf*> admitted_;   ///< one at a time, and in use until the engine settles
  std::vector<wire::Packet> parsed_;
  unsigned next_lane_ = 0;
  bool is_backed_up_ = false;  ///< the link was not read, for want of room to put its frames
  Time last_traffic_{};
  Time stalled_since_ = transport::kNever;
};

}  // namespace urnic::dataplane
