#include "ctrl/socket/access.h"

#include <fmt/format.h>
#include <grp.h>
#include <sys/stat.h>

#include <algorithm>
#include <vector>

namespace urnic::ctrl {
namespace {

bool has_group(const abi::Fd& connection, gid_t group) {
  socklen_t size = 0;
  ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  return ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) == 0 &&
         std::ranges::count(groups, group) != 0;
}

ucred peer_of(const abi::Fd& connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  abi::checked(::getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size),
               "cannot identify the client");
  return peer;
}

}  // namespace

Client Client::of(const abi::Fd& connection, const config::AccessSettings& access) {
  const ucred peer = peer_of(connection);
  return {peer, peer.uid == 0 || peer.uid == ::geteuid() || peer.gid == access.operators ||
                    (access.operators && has_group(connection, *access.operators))};
}

void Client::require_operator(std::string_view what) const {
  if (is_operator) return;
  throw abi::Error(EPERM, fmt::format("{} is for root, the daemon's user and the group that "
                                      "`operators` names in [access], and uid {} is none of those",
                                      what, process.uid));
}

void check_may_connect(const abi::Fd& connection, const config::AccessSettings& access) {
  const ucred peer = peer_of(connection);
  const gid_t group = access.group.value_or(access.starting_group);
  mode_t right = S_IWOTH;
  if (peer.gid == group || has_group(connection, group)) right = S_IWGRP;
  if (peer.uid == access.owner.value_or(::geteuid())) right = S_IWUSR;
  if (peer.uid == 0 || (access.mode & right) != 0) return;
  throw abi::Error(EACCES,
                   fmt::format("uid {} may not connect to urnicd; run as the daemon's user, "
                               "or join the group that `group` names in [access]",
                               peer.uid));
}

void become(const config::AccessSettings::User& user) {
  if (::geteuid() == user.uid && ::getuid() == user.uid) return;
  if (::setgroups(0, nullptr) != 0 || ::setgid(user.gid) != 0 || ::setuid(user.uid) != 0) {
    const abi::Error error = abi::system_error(fmt::format("cannot become uid {}", user.uid));
    throw abi::Error(error.code(), error.what() + std::string("; start urnicd as root, or remove "
                                                              "`user` from [access]"));
  }
}

}  // namespace urnic::ctrl
