// One RDMA device, as the control thread sees it. It owns the link, the rules and the tables, the
// protocols that run under the control lock, and a lane for each lcore, which carries the frames.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "dataplane/netstack/overlay_routes.h"
#include "dataplane/netstack/qp1.h"
#include "dataplane/netstack/tap.h"
#include "dataplane/pipeline/lane.h"
#include "dataplane/threads.h"

namespace urnic::dataplane {

class Device {
 public:
  /// The most buffers that a lane holds, apart from those in its link's queues.
  static constexpr unsigned kLaneBuffers = 12 * kBurst;

  /// The lcores for the link of the device with that index.
  static LinkUsers link_users(uint8_t index, unsigned lcores) { return {lcores, index % lcores}; }

  /// `settings` has the link's MAC and MTU. `index` is the device's place in the daemon.
  Device(config::DeviceSettings settings, uint8_t index, std::unique_ptr<Link> link, Mempool& pool,
         Threads& threads);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  /// Before the lcores start. Returns the link for a device that lives in that segment, and that
  /// this one must outlive.
  std::unique_ptr<Link> add_overlay(const config::Overlay& overlay, const Mempool& overlay_pool);

  // Any thread may use these.

  /// As it was started. port() has the current addresses and MTU.
  [[nodiscard]] const config::DeviceSettings& settings() const { return settings_; }
  [[nodiscard]] const Link::Traits& link() const { return link_->traits(); }
  /// Other devices may share it.
  [[nodiscard]] const Mempool& pool() const { return pool_; }
  Lcores& lcores() { return threads_.lcores; }
  /// It is for its lcore, or a call to that.
  Lane& lane(unsigned lcore) { return *lanes_[lcore]; }
  /// The rules have a lock of their own, so that loading many holds up nothing else.
  std::mutex& flows_mutex() { return flows_mutex_; }
  steering::FlowTable& flows() { return flows_; }

  // The rest is for the holder of the control lock.

  [[nodiscard]] const transport::Port& port() const { return host_side_.port; }
  transport::DeviceTables& tables() { return tables_; }
  HostStack& host() { return host_; }
  Groups& groups() { return groups_; }
  Qp1& qp1() { return qp1_; }

  /// Null if there is none. Away from its lcore, only its number and its setup may be read.
  [[nodiscard]] const transport::QueuePair* find_qp(wire::Qpn number) const;
  /// Runs `function` on the QP's lcore. False if there is no such QP.
  bool call_with_qp(wire::Qpn number, const std::function<void(transport::QueuePair&)>& function);

  void count(transport::Counter counter) { host_side_.counters.add(counter); }
  /// Each lcore's, up to the end of the pass that it is in. No lcore is stopped.
  std::vector<transport::Counters> lcore_counters();
  /// The sum of those, with the control thread's counts and the link's own losses.
  transport::Counters counters() { return total_of(lcore_counters()); }
  transport::Counters total_of(std::vector<transport::Counters> of_lcores);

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

  [[nodiscard]] size_t capture_count() const { return capture_count_; }
  /// `interface` is the device's number in that capture.
  void attach_capture(Recorder& recorder, uint8_t interface);
  /// Returns how many frames it missed.
  uint64_t detach_capture(Recorder& recorder);

  // For the control thread's rounds.

  void handle_from_lcore(const HostNote& note, wire::Bytes bytes);
  /// As for ControlThread::Work.
  Time finish_round(Time now, std::vector<pollfd>& watched);

 private:
  void update_lanes(const std::function<void(LaneState&)>& update);
  void publish_addresses();
  void publish_group(const wire::IpAddress& address, const Groups::Group* group);
  void publish_overlays(Time now);
  void maintain();
  void send_from_tap();

  config::DeviceSettings settings_;
  std::unique_ptr<Link> link_;
  Mempool& pool_;
  Threads& threads_;
  transport::DeviceTables tables_;
  std::mutex flows_mutex_;
  steering::FlowTable flows_;
  HostOutbox outbox_;
  HostSide host_side_;
  std::vector<std::unique_ptr<Lane>> lanes_;  ///< by lcore
  HostStack host_;
  Groups groups_;
  Qp1 qp1_;
  std::optional<Tap> tap_;
  std::map<uint32_t, OverlayRoutes> overlays_;  ///< that it carries, by VNI
  bool overlays_may_have_changed_ = true;
  std::vector<std::shared_ptr<transport::EventSink>> listeners_;
  size_t capture_count_ = 0;
  mad::Timer maintenance_;
  bool is_switched_on_ = true;
  bool was_up_;
};

/// One round of the control thread, as for ControlThread::Work. `devices` are in order of index.
Time run_control_round(Threads& threads, std::span<const std::unique_ptr<Device>> devices, Time now,
                       std::vector<pollfd>& watched);

}  // namespace urnic::dataplane
