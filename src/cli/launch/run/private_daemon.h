// The process of a run's daemon.
#pragma once

#include "cli/launch/process/process.h"

namespace urnic::cli {

class PrivateDaemon {
 public:
  /// Starts `command`, which is urnicd with its configuration and socket. It logs to the run's log.
  PrivateDaemon(const Command& command, const SignalQueue& signals);

  [[nodiscard]] pid_t pid() const { return process_.pid(); }
  /// Returns 0 once the daemon is ready, or else the signal that interrupted the wait. Throws
  /// abi::Error if the daemon does not start.
  int await_ready(const SignalQueue& signals);
  /// If the daemon has ended, this says so, once.
  void report_early_end();
  /// False unless the daemon ended well.
  bool stop();

 private:
  Pipe ready_;
  Child process_;
  bool has_ended_early_ = false;
};

}  // namespace urnic::cli
