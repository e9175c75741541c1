// The model of a fabric: links with a rate and a delay, between NICs and store-and-forward switches
// that have shared buffers, eight priorities, ECN, PFC and ECMP. It has no I/O and no clock. Its
// time starts at zero, and moves only from event to event. It is driven so:
//
//   while (nic = run_until(limit)):
//     receive(nic) until it is empty;
//     send(nic, ...) a few frames of the priorities that are not backlogged(nic);
//     wake_nic_at(nic, its next timer).
//
// network.cpp moves frames over links, switching.cpp takes them through switches, and faults.cpp
// changes the links.
#pragma once

#include <random>

#include "fabric/history_recorder.h"
#include "fabric/timetable.h"

namespace urnic::fabric {

/// Sees the frames of the ports that are watched. It may finish them.
class PortWatcher {
 public:
  virtual ~PortWatcher() = default;
  /// `drop` is the counter of a frame that goes no further, or null.
  virtual void handle_frame(PortId port, Packet& packet, bool is_sent, PortCounter drop) = 0;
};

class Network {
 public:
  /// A NIC takes no more frames while this much waits in it. Its QPs wait their turn long before,
  /// but nothing holds back its acknowledgements while it is paused.
  static constexpr uint64_t kNicQueueBytes = 1 << 20;

  /// `macs` has the address of each NIC.
  Network(Topology topology, std::span<const wire::MacAddress> macs,
          PortWatcher* watcher = nullptr);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Time now() const { return now_; }
  [[nodiscard]] Time next_event() const { return timetable_.first().time; }
  [[nodiscard]] bool has_frames() const { return pool_.in_use() != 0; }
  /// How much of its time it has had frames.
  [[nodiscard]] Time time_busy() const { return time_busy_; }

  /// Runs the events up to `limit`, but stops early at a NIC that has received a frame, has sent
  /// the last frame of a priority, or was to be woken. Returns that NIC.
  std::optional<NodeId> run_until(Time limit);

  // For NICs.

  /// The caller writes a frame in it, with at least an Ethernet header.
  PacketPointer make_packet(uint16_t length) { return pool_.make(length); }
  [[nodiscard]] bool can_send(NodeId nic) const {
    return ports_[port_of_nic(nic)].queues.bytes() < kNicQueueBytes;
  }
  void send(NodeId nic, PacketPointer packet);
  /// The priorities of which frames wait in the NIC for its link.
  [[nodiscard]] wire::PrioritySet backlogged(NodeId nic) const {
    return ports_[port_of_nic(nic)].queues.waiting();
  }
  /// When the NIC will have sent the frame that it is sending. It may be past.
  [[nodiscard]] Time link_free_at(NodeId nic) const {
    return ports_[port_of_nic(nic)].transmitter.free_at();
  }
  /// Null if nothing has arrived.
  PacketPointer receive(NodeId nic) { return arrived_[nic].pop(); }
  /// It replaces the earlier time, so call it after all else that the NIC does.
  void wake_nic_at(NodeId nic, Time time) { timetable_.set(nic_event(nic), std::max(time, now_)); }

  // For operators. A fault replaces the one before it.

  void set_link_fault(size_t link, const Fault& fault);
  void set_switch_fault(NodeId node, const Fault& fault);
  [[nodiscard]] bool is_up(PortId port) const { return ports_[port].is_up; }
  /// Requires a watcher.
  void watch(PortId port, bool is_watched) { ports_[port].is_watched = is_watched; }
  [[nodiscard]] Status status() const;
  [[nodiscard]] History history() const { return recorder_.history(now_); }

 private:
  // The timetable's sources. At one instant, ports send before they receive, and NICs come last.
  static uint32_t transmit_event(PortId port) { return port; }
  [[nodiscard]] uint32_t arrival_event(PortId sender) const { return ports_.size() + sender; }
  [[nodiscard]] uint32_t nic_event(NodeId nic) const { return 2 * ports_.size() + nic; }

  void advance_to(Time time);
  [[nodiscard]] NodeId nic_with(const wire::MacAddress& mac) const;
  void enqueue(PortId id, unsigned priority, PacketPointer packet);
  void plan_transmission(PortId id);
  void transmit(PortId id);
  void transmit_pause(PortId id);
  void transmit_frame(PortId id, unsigned priority);
  PacketPointer dequeue(PortId id, unsigned priority);
  void put_on_link(PortId id, PacketPointer packet);
  void deliver(PortId sender);
  void receive_pause(PortId id, Packet& packet);
  void drop(PortId id, Packet& packet, PortCounter reason);
  void show(PortId id, Packet& packet, bool is_sent, PortCounter drop = nullptr) {
    if (ports_[id].is_watched) watcher_->handle_frame(id, packet, is_sent, drop);
  }
  bool happens(double chance) { return std::generate_canonical<double, 53>(random_) < chance; }

  // switching.cpp
  SharedBuffer& buffer_of(NodeId node) { return buffers_[node - arrived_.size()]; }
  void switch_frame(PortId ingress, PacketPointer packet);
  void flood(NodeId node, Packet& packet);
  void admit(PortId egress, PacketPointer packet);
  bool has_room(const Port& port, unsigned priority, uint32_t frame_bytes);
  void release_buffer(const Packet& packet, unsigned priority);
  void mark_if_congested(Port& port, Packet& packet, unsigned priority);

  // faults.cpp
  void apply_faults();
  void apply_faults_to(PortId id);
  void hasten_frames(PortId id, double share_of_time);
  void lose_frames(PortId id);

  Layout layout_;
  PortWatcher* watcher_;
  std::vector<std::pair<uint64_t, NodeId>> nics_by_mac_;  ///< sorted
  PacketPool pool_;
  std::vector<Port> ports_;
  std::vector<SharedBuffer> buffers_;  ///< by switch
  std::vector<PacketQueue> arrived_;   ///< by NIC
  std::vector<Fault> link_faults_;
  std::vector<Fault> node_faults_;
  Routes routes_{layout_};
  Timetable timetable_;
  HistoryRecorder recorder_{ports_, routes_};
  std::mt19937_64 random_;
  Time now_{};
  Time time_busy_{};
};

}  // namespace urnic::fabric
