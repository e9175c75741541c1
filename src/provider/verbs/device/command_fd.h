// ibv_context.cmd_fd, which a program passes on so that another can import the context.
#pragma once

#include "provider/daemon/connection.h"

namespace urnic::provider {

/// Unlike a PrivateFd, it stays as it is in a forked child. If the program closes or replaces it,
/// whatever then has the number is left alone.
class CommandFd {
 public:
  /// Has the connection's new context join the one that `imported` is the command descriptor of,
  /// and takes that descriptor over if it succeeds. With -1, gets a new one. Throws abi::Error.
  CommandFd(Connection& connection, int imported);
  CommandFd(const CommandFd&) = delete;
  CommandFd& operator=(const CommandFd&) = delete;
  ~CommandFd() {
    if (identity_of(fd_.get()) != identity_) fd_.release();
  }

  [[nodiscard]] int get() const { return fd_.get(); }

 private:
  abi::Fd fd_;
  FileIdentity identity_{};
};

}  // namespace urnic::provider
