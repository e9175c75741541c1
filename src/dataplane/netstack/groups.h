// The multicast groups that a device listens to, the QPs attached to each, and the IGMPv3 and MLDv2
// reports that tell switches about them.
#pragma once

#include <map>

#include "dataplane/netstack/host_side.h"
#include "mad/clock.h"
#include "mad/message.h"
#include "wire/packet.h"

namespace urnic::dataplane {

class Groups {
 public:
  struct Group {
    std::map<wire::Qpn, unsigned> qps;  ///< with how many times each is attached
    unsigned subscribers = 0;           ///< attachments included
  };
  using Table = std::map<std::array<uint8_t, 16>, Group>;

  /// Hears of each change to a group. The second argument is null if the device has left it.
  using Observer = std::function<void(const wire::IpAddress&, const Group*)>;

  Groups(HostSide& device, Observer observer);

  /// Listens to the group, and gives its packets to the QP if there is one. Throws abi::Error.
  [[nodiscard]] mad::Hold subscribe(const wire::IpAddress& group, std::optional<wire::Qpn> qp = {});

  [[nodiscard]] const Table& table() const { return groups_; }
  [[nodiscard]] bool has(const wire::IpAddress& group) const {
    return groups_.contains(group.bytes);
  }

  /// Takes a HostPacket::kGroupQuery.
  void handle_query(const wire::Headers& headers);

 private:
  void announce(const wire::IpAddress& group, unsigned times, bool is_change);
  void send_reports();
  void send_report(bool ipv4, unsigned count, wire::Bytes records);

  struct Report {
    unsigned times;
    bool is_change;
    mad::Time due;
  };

  HostSide& device_;
  Observer observer_;
  Table groups_;
  std::map<std::array<uint8_t, 16>, Report> reports_;
  mad::Timer timer_;
};

}  // namespace urnic::dataplane
