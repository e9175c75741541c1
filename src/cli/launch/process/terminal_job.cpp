#include "cli/launch/process/terminal_job.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

namespace urnic::cli {
namespace {

/// A shell's `fg` sends no signal to a job that is running, so the terminal must be watched.
constexpr int kTerminalWatchMs = 100;

/// Returns whether `group` now has the terminal.
bool lend_terminal(pid_t group) {
  if (::tcgetpgrp(STDIN_FILENO) == ::getpgrp()) ::tcsetpgrp(STDIN_FILENO, group);
  return ::tcgetpgrp(STDIN_FILENO) == group;
}

/// The signal that has stopped the child, or 0.
int stopping_signal(pid_t child) {
  siginfo_t change{};
  ::waitid(P_PID, child, &change, WSTOPPED | WNOHANG);
  return change.si_pid == child ? change.si_status : 0;
}

}  // namespace

bool is_whole_terminal_job() {
  return ::getpgrp() == ::getpid() && ::tcgetpgrp(STDIN_FILENO) > 0 && ::isatty(STDOUT_FILENO) != 0;
}

void supervise_as_terminal_job(Child& child, const SignalQueue& signals) {
  const pid_t group = child.pid();
  ::setpgid(group, group);
  while (!child.status()) {
    const bool has_terminal = lend_terminal(group);
    if (const int signal = stopping_signal(group)) {
      const bool only_lacked_terminal = has_terminal && (signal == SIGTTIN || signal == SIGTTOU);
      // This returns when the shell continues the job.
      if (!only_lacked_terminal) ::kill(0, signal);
      lend_terminal(group);
      ::kill(-group, SIGCONT);
    }
    pollfd event{signals.fd(), POLLIN};
    if (::poll(&event, 1, kTerminalWatchMs) <= 0) continue;
    // Even a signal from the keyboard has not reached the other group.
    if (const int signal = signals.take_waiting()) child.send(signal);
  }
}

void take_terminal_back() {
  const pid_t foreground = ::tcgetpgrp(STDIN_FILENO);
  if (foreground <= 0 || ::kill(-foreground, 0) == 0 || errno != ESRCH) return;
  std::signal(SIGTTOU, SIG_IGN);
  ::tcsetpgrp(STDIN_FILENO, ::getpgrp());
}

}  // namespace urnic::cli
