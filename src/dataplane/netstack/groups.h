// The multicast groups that a device listens to, the QPs attached to each, and the IGMPv3 and MLDv2
// reports that tell switches about them.
#pragma once

#include <map>

#include "dataplane/netstack/host_stack.h"
#include "mad/clock.h"
#include "mad/message.h"

namespace urnic::dataplane {

class Groups {
 public:
  struct Group {
    std::map<wire::Qpn, unsigned> qps;  ///< with how many times each is attached
    unsigned subscribers = 0;           ///< attachments included
  };
  using Table = std::map<std::array<uint8_t, 16>, Group>;

  Groups(transport::Engine& engine, mad::Clock& clock, HostStack::Send send);

  /// Listens to the group, and gives its packets to the QP if there is one. Throws abi::Error.
  [[nodiscard]] mad::Hold subscribe(const wire::IpAddress& group, std::optional<wire::Qpn> qp = {});

  [[nodiscard]] const Table& table() const { return groups_; }
  [[nodiscard]] bool has(const wire::IpAddress& group) const {
    return groups_.contains(group.bytes);
  }

  /// Visits each QP that is to get a copy. Requires has() of the packet's destination.
  template <typename Visit>
  void for_each_receiver(const wire::RocePacket& packet, const Visit& visit) const {
    for (const auto& [number, times] : groups_.at(packet.destination().bytes).qps) {
      transport::QueuePair* qp = engine_.qps().find(value_of(number));
      if (qp != nullptr && !blocks(*qp, packet)) visit(*qp);
    }
  }
  /// False if the frame is not a membership query.
  bool handle_query(const wire::Headers& headers);

 private:
  [[nodiscard]] bool blocks(const transport::QueuePair& qp, const wire::RocePacket& packet) const;
  void announce(const wire::IpAddress& group, unsigned times, bool is_change);
  void send_reports();
  void send_report(bool ipv4, unsigned count, wire::Bytes records);

  struct Report {
    unsigned times;
    bool is_change;
    mad::Time due;
  };

  transport::Engine& engine_;
  mad::Clock& clock_;
  HostStack::Send send_;
  Table groups_;
  std::map<std::array<uint8_t, 16>, Report> reports_;
  mad::Timer timer_;
};

}  // namespace urnic::dataplane
