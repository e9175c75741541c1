// Applies the access settings to connections and to the daemon.
// docs/reference/security.md has the model.
#pragma once

#include <sys/socket.h>

#include <string_view>

#include "abi/fd.h"
#include "config/access_settings.h"

namespace urnic::ctrl {

/// The process at the other end of a connection, as it was when it connected.
struct Client {
  ucred process;
  bool is_operator;

  static Client of(const abi::Fd& connection, const config::AccessSettings& access);

  /// Throws EPERM, saying that `what` is for operators, unless this is one.
  void require_operator(std::string_view what) const;
};

/// Throws EACCES unless the owner, group and mode of the socket's file would let the process at the
/// other end connect. It is for a connection that did not come through that file.
void check_may_connect(const abi::Fd& connection, const config::AccessSettings& access);

/// Gives up root for good, in every thread. Throws abi::Error.
void become(const config::AccessSettings::User& user);

}  // namespace urnic::ctrl
