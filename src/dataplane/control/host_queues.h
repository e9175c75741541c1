// The frames that pass between the lcores and the control thread. They are copied, so a control
// thread that is slow or flooded takes nothing from the packet path.
#pragma once

#include <deque>
#include <variant>
#include <vector>

#include "dataplane/control/control_thread.h"
#include "dataplane/lcore/frame_ring.h"
#include "dataplane/lcore/lcore.h"
#include "dataplane/netstack/host_packets.h"

namespace urnic::dataplane {

struct HostNote {
  uint8_t device;
  HostPacket kind = HostPacket::kOther;
  bool is_for_tap = false;
  /// If it has one, the bytes are no frame but a StationReport about that segment.
  std::optional<uint32_t> vni;
};

/// From one lcore to the control thread.
class HostInbox {
 public:
  explicit HostInbox(ControlThread& control) : control_(control) {}

  /// For the lcore. False if there is no room. Pings and a tap's traffic get only half of the room,
  /// so that a flood of them does not shut out ARP or a connection request.
  bool push(const HostNote& note, wire::Bytes bytes);
  /// For the control thread.
  FrameRing<HostNote>& ring() { return ring_; }

 private:
  ControlThread& control_;
  FrameRing<HostNote> ring_{size_t{1} << 20};
};

/// From the control lock's holder to the lcore that sends one device's own frames.
class HostOutbox {
 public:
  using Ring = FrameRing<std::monostate>;

  static constexpr size_t kMaxBacklogBytes = size_t{32} << 20;

  HostOutbox(ControlThread& control, Lcore& lcore) : control_(control), lcore_(lcore) {}

  /// False if the backlog has no room for a copy.
  bool send(wire::Bytes frame);
  /// For each round of the control thread, once it has emptied the inboxes.
  void send_backlog();
  [[nodiscard]] bool has_backlog() const { return !backlog_.empty(); }

  /// For the lcore.
  Ring& ring() { return ring_; }

 private:
  /// The frames of one round may all be for this daemon, and must then fit in an inbox.
  static constexpr unsigned kFramesPerRound = 256;

  bool try_push(wire::Bytes frame);

  ControlThread& control_;
  Lcore& lcore_;
  Ring ring_{size_t{256} << 10};
  unsigned frames_left_ = kFramesPerRound;
  std::deque<std::vector<uint8_t>> backlog_;
  size_t backlog_bytes_ = 0;
};

}  // namespace urnic::dataplane
