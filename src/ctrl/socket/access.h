// Who may connect, who may operate, and whom the daemon runs as. docs/security.md has the model.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string_view>

#include "abi/fd.h"

namespace urnic::ctrl {

struct AccessSettings {
  struct User {
    uid_t uid;
    gid_t gid;
  };

  // Of the socket's file. The daemon's own, unless they are set.
  std::optional<uid_t> owner;
  std::optional<gid_t> group;
  mode_t mode = 0600;
  gid_t starting_group = ::getegid();  ///< the daemon's when it makes the file

  std::optional<gid_t> operators;  ///< besides root and the daemon's user
  std::optional<User> run_as;      ///< once the ports and sockets are open
};

/// The process at the other end of a connection, as it was when it connected.
struct Client {
  ucred process;
  bool is_operator;

  static Client of(const abi::Fd& connection, const AccessSettings& access);

  /// Throws EPERM, saying that `what` is for operators, unless this is one.
  void require_operator(std::string_view what) const;
};

/// Throws EACCES unless the owner, group and mode of the socket's file would let the process at the
/// other end connect. It is for a connection that did not come through that file.
void check_may_connect(const abi::Fd& connection, const AccessSettings& access);

/// Gives up root for good, in every thread. Throws abi::Error.
void become(const AccessSettings::User& user);

}  // namespace urnic::ctrl
