// Who may connect, who may operate, and whom the daemon runs as.
// docs/reference/security.md has the model.
#pragma once

#include <unistd.h>

#include <optional>

namespace urnic::config {

struct AccessSettings {
  struct User {
    uid_t uid;
    gid_t gid;
  };

  // The owner and group of the socket's file. Unless they are set, they are the daemon's.
  std::optional<uid_t> owner;
  std::optional<gid_t> group;
  mode_t mode = 0600;
  gid_t starting_group = ::getegid();  ///< the daemon's when it makes the file

  std::optional<gid_t> operators;  ///< besides root and the daemon's user
  std::optional<User> run_as;      ///< once the ports and sockets are open
  /// Operators on a device's own socket see the devices of the other sockets too.
  bool operators_see_all = false;
};

}  // namespace urnic::config
