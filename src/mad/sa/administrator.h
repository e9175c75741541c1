// A subnet administrator. RoCE has none, so any port can serve as one: it keeps the multicast
// groups and their members, and answers for paths from its port's broadcast group.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "mad/agent.h"
#include "mad/sa/sa_records.h"

namespace urnic::mad {

class Administrator {
 public:
  static constexpr size_t kMaxGroups = 4096;
  static constexpr size_t kMaxMemberships = 65536;

  struct Setup {
    uint64_t guid = 0;
    std::string description;
    BroadcastGroup broadcast;
    /// The addresses that the port has or has heard from, for a query that names no end of its
    /// path.
    std::function<std::vector<wire::IpAddress>()> known_addresses;
    std::function<bool(const wire::IpAddress&)> is_on_link;
  };

  Administrator(Agent& agent, Setup setup);

  /// Sets the MTU of later paths and new groups, as an ibv_mtu.
  void set_mtu(uint8_t mtu) { setup_.broadcast.mtu = mtu; }
  /// One record for each member of each group.
  [[nodiscard]] std::vector<McMemberRecord> members() const;

 private:
  using Gid = std::array<uint8_t, 16>;

  struct Group {
    McMemberRecord record;
    std::map<Gid, uint8_t> join_states;
  };

  void handle(const Received& request);
  void handle_members(const Received& request, uint64_t mask);
  /// The records that a query asks for. It stops at the first that is too many for an answer.
  [[nodiscard]] std::vector<McMemberRecord> find_members(const Received& query,
                                                         const McMemberRecord& wanted,
                                                         uint64_t mask) const;
  void handle_paths(const Received& request, uint64_t mask);
  void handle_nodes(const Received& request);
  /// These return a status, and turn `record` into the answer.
  uint16_t join(McMemberRecord& record, uint64_t mask);
  uint16_t leave(McMemberRecord& record);
  [[nodiscard]] McMemberRecord new_group(const McMemberRecord& wanted, uint64_t mask) const;
  template <typename Record>
  void answer(const Received& request, uint16_t status, const std::vector<Record>& records);
  template <typename Record>
  void answer_query(const Received& request, const std::vector<Record>& records);

  Agent& agent_;
  Setup setup_;
  std::map<Gid, Group> groups_;
  /// The LIDs of groups that have gone. With those in use, they form one run from the first LID.
  std::set<uint16_t> free_lids_;
  size_t memberships_ = 0;
  Hold service_;
};

}  // namespace urnic::mad
