// What the stages of one lane share. Only the lane's lcore uses it. The control thread changes its
// copies of the device's settings by calls to that lcore.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "config/settings.h"
#include "dataplane/capture/captures.h"
#include "dataplane/control/host_queues.h"
#include "dataplane/lcore/mesh.h"
#include "dataplane/links/link.h"
#include "dataplane/links/overlay.h"
#include "steering/flow_table.h"
#include "transport/engine.h"

namespace urnic::dataplane {

/// A frame on its way through a lane. Whoever has it owns a reference to the buffer.
struct Frame {
  rte_mbuf* buffer;
  Impairments impairments = 0;
  /// Sent, it comes back if it is multicast. Received, it was sent by a device of this daemon,
  /// which can be paused.
  bool is_local = false;
  bool is_looped = false;  ///< it was received from this same device
};

/// How a frame came to be for a queue pair.
enum class SteeredBy : uint8_t {
  kNothingYet,  ///< it is to meet the fault rules on the lcore of the QP that it names
  kQpNumber,
  kGroup,
  kRule,
};

/// A frame on its way to the lcore that has its queue pair.
struct Handover {
  rte_mbuf* buffer;
  steering::Delivery delivery;
  uint8_t device;
  SteeredBy steered_by;
  bool is_local;
  bool is_looped;
};

struct LaneState {
  /// What the lane is connected to. All of it outlives the lane.
  struct Wiring {
    const config::DeviceSettings& settings;
    uint8_t device;  ///< its index in the daemon
    Lcore& lcore;
    Link& link;
    Mempool& pool;
    const steering::FlowTable& flows;
    transport::DeviceTables& tables;
    Mesh<Handover>::End& handovers;
    HostInbox& to_control;
    HostOutbox::Ring* from_control;  ///< null for all but one of a device's lanes
  };

  LaneState(const Wiring& wiring, const transport::Port& port, transport::BlockingWatch& watch,
            std::function<void()> copy_lent_payloads);

  /// It may not be kept across a delivery or a transmission, since those can be suspended.
  [[nodiscard]] steering::RuleReader rules() const { return wiring.flows.reader(lcore); }
  void count(transport::Counter counter, uint64_t amount = 1) {
    engine.counters().add(counter, amount);
  }
  /// Counts the frame, shows it to the captures, and frees it.
  [[gnu::noinline]] void drop(const Frame& frame, bool is_sent, transport::Counter reason);
  /// Queues the frame for another lcore, with a reference of its own. While that lcore is too far
  /// behind, a frame whose sender cannot be paused is dropped.
  [[gnu::noinline]] void hand_over(unsigned to, const Frame& frame,
                                   const steering::Delivery& delivery, SteeredBy steered_by);

  const Wiring wiring;
  const unsigned lcore;
  transport::Engine engine;
  Captures captures;
  bool is_switched_on = true;
  std::vector<wire::IpAddress> answered_addresses;
  /// The multicast groups that the device listens to, with the QPs that are attached to each.
  std::map<decltype(wire::IpAddress::bytes), std::vector<wire::Qpn>> groups;
  std::map<uint32_t, std::unique_ptr<OverlayQueue>> overlays;  ///< that the device carries, by VNI
  /// Frames that the device has sent to itself, and has yet to receive.
  FrameQueue looped;
  Time last_traffic{};
};

/// The counter for a frame that is dropped for its defect.
transport::Counter counter_for(wire::Defect defect);

}  // namespace urnic::dataplane
