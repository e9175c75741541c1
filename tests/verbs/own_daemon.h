// For tests that stop or kill their daemon.
#pragma once

#include <sys/socket.h>

#include <csignal>

#include "fixture.h"

namespace urnic::verbs {

/// While it lasts, devices are opened on a daemon that nothing else uses.
class OwnDaemon {
 public:
  OwnDaemon() : outer_(std::getenv("URNIC_SOCKET")) {
    run_ = ::popen(
        "exec \"$URNIC_CLI\" run -- sh -c 'echo $$ $URNIC_SOCKET; exec sleep 600' 2>/dev/null",
        "r");
    std::array<char, 256> path{};
    if (run_ == nullptr || std::fscanf(run_, "%d %255s", &command_, path.data()) != 2) must(ECHILD);
    ::setenv("URNIC_SOCKET", path.data(), 1);
  }
  OwnDaemon(const OwnDaemon&) = delete;
  OwnDaemon& operator=(const OwnDaemon&) = delete;
  ~OwnDaemon() {
    ::kill(command_, SIGTERM);
    ::pclose(run_);
    ::setenv("URNIC_SOCKET", outer_.c_str(), 1);
  }

 private:
  std::string outer_;
  FILE* run_;
  pid_t command_ = 0;
};

inline void signal_daemon_of(const Device& device, int signal) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  ASSERT_EQ(::getsockopt(device.context->cmd_fd, SOL_SOCKET, SO_PEERCRED, &peer, &size), 0);
  ASSERT_GT(peer.pid, 0);
  ASSERT_EQ(::kill(peer.pid, signal), 0);
}

}  // namespace urnic::verbs
