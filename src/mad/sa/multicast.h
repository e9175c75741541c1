// Joining and leaving multicast groups, through the subnet administrator if there is one. The
// administrator knows ports, not programs, so it hears of a leave only when the port's last member
// of that kind has gone.
#pragma once

#include <functional>
#include <list>

#include "mad/agent.h"
#include "mad/sa/sa_records.h"

namespace urnic::mad {

class MulticastClient {
 public:
  struct Join {
    wire::IpAddress group;
    bool send_only = false;
    /// Keeps the member attached. It is made before the join, and released if the join fails.
    Hold attachment;
    // Either `joined` or `failed` is called later, never from within join(), and may release the
    // membership.
    std::function<void(const McMemberRecord&)> joined;
    /// Gets the administrator's status, or nothing if the administrator did not answer.
    std::function<void(std::optional<uint16_t>)> failed;
  };

  MulticastClient(Agent& agent, std::optional<Peer> administrator, BroadcastGroup broadcast)
      : agent_(agent), administrator_(administrator), broadcast_(broadcast) {}

  /// Sets the MTU of later joins, as an ibv_mtu.
  void set_mtu(uint8_t mtu) { broadcast_.mtu = mtu; }
  /// Releasing the result leaves the group, or abandons the join.
  [[nodiscard]] Hold join(Join request);

 private:
  struct Member {
    Member(Clock& clock, Join request) : request(std::move(request)), timer(clock) {}

    [[nodiscard]] uint8_t join_state() const {
      return request.send_only ? McMemberRecord::kSendOnlyFullMember : McMemberRecord::kFullMember;
    }

    Join request;
    bool counts = true;  ///< the administrator may have it on record
    Hold transaction;
    Timer timer;
  };

  /// The local members that the administrator sees as one membership.
  struct Membership {
    size_t members = 0;
    bool needs_delete = false;  ///< for a member that has gone
  };

  using Key = std::pair<std::array<uint8_t, 16>, uint8_t>;

  static Key key_of(const Member& member) {
    return {member.request.group.bytes, member.join_state()};
  }
  Hold ask(uint8_t method, const Member& member, Agent::Done done);
  void handle_answer(Member& member, const Received* answer);
  void withdraw(Member& member, bool tell_administrator);

  Agent& agent_;
  std::optional<Peer> administrator_;
  BroadcastGroup broadcast_;
  std::list<Member> members_;
  std::map<Key, Membership> memberships_;
  std::map<Key, Hold> leaves_;
};

}  // namespace urnic::mad
