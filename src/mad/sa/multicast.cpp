#include "mad/sa/multicast.h"

namespace urnic::mad {
namespace {

constexpr Agent::Patience kPatience{std::chrono::seconds(1), 3};

}  // namespace

Hold MulticastClient::join(Join request) {
  const auto position = members_.emplace(members_.end(), agent_.clock(), std::move(request));
  Member& member = *position;
  Membership& membership = memberships_[key_of(member)];
  ++membership.members;
  if (administrator_) {
    // A Delete that was sent again now would undo this join.
    membership.needs_delete |= leaves_.erase(key_of(member)) != 0;
    member.transaction = ask(kMethodSet, member, [this, &member](const Received* answer) {
      handle_answer(member, answer);
    });
  } else {
    member.timer.start({}, [this, &member] {
      std::exchange(member.request.joined,
                    {})(McMemberRecord::for_group(member.request.group, broadcast_));
    });
  }
  return hold_until([this, position] {
    withdraw(*position, true);
    members_.erase(position);
  });
}

Hold MulticastClient::ask(uint8_t method, const Member& member, Agent::Done done) {
  const McMemberRecord record{.group = member.request.group,
                              .port = administrator_->local,
                              .scope_and_state = member.join_state()};
  return agent_.request(*administrator_, sa_request(method, McMemberRecord::kMembership, record),
                        kPatience, std::move(done));
}

void MulticastClient::handle_answer(Member& member, const Received* answer) {
  std::optional<uint16_t> status;
  if (answer != nullptr) status = answer->message.header().status.get();
  if (status == 0) {
    return std::exchange(member.request.joined,
                         {})(answer->message.read<McMemberRecord>(sizeof(SaHeader)));
  }
  // A timeout may mean that only the answers were lost, so the administrator is told of the leave.
  withdraw(member, !status);
  std::exchange(member.request.failed, {})(status);
}

void MulticastClient::withdraw(Member& member, bool tell_administrator) {
  member.request.attachment.reset();
  member.transaction.reset();
  const Key key = key_of(member);
  if (!std::exchange(member.counts, false)) return;
  Membership& membership = memberships_.at(key);
  membership.needs_delete |= tell_administrator;
  if (--membership.members != 0) return;
  const bool needs_delete = membership.needs_delete;
  memberships_.erase(key);
  if (administrator_ && needs_delete) {
    leaves_[key] =
        ask(kMethodDelete, member, [this, key](const Received* /*answer*/) { leaves_.erase(key); });
  }
}

}  // namespace urnic::mad
