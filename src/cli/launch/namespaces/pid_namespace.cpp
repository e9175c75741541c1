#include "cli/launch/namespaces/pid_namespace.h"

#include <fmt/format.h>
#include <sched.h>

#include <charconv>
#include <cstdio>

#include "cli/launch/namespaces/mount_namespace.h"
#include "cli/launch/namespaces/mounts.h"
#include "cli/output/run_log.h"

namespace urnic::cli {
namespace {

constexpr pid_t kBodyPid = 2;  ///< it comes after the first process

/// The namespace's first process. It adopts the orphans, and ends when `lifeline` closes.
void act_as_init(Pipe& lifeline) {
  lifeline.writer = {};
  // The kernel then reaps the orphans.
  std::signal(SIGCHLD, SIG_IGN);
  char unused = 0;
  TEMP_FAILURE_RETRY(::read(lifeline.reader.get(), &unused, sizeof(unused)));
}

void mount_own_proc() {
  try {
    mount_or_throw("proc", "/proc", "proc", restrictions_of("/proc"));
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(),
                     fmt::format("{}; a container must not mask parts of /proc, so give Docker "
                                 "--security-opt systempaths=unconfined, or podman --security-opt "
                                 "unmask=ALL",
                                 error.what()));
  }
}

/// A shell with job control takes the terminal for its own process group. It cannot give it back
/// from inside the namespace, where this process's group has no number. So this takes it back from
/// a group that has ended.
void take_terminal_back() {
  const pid_t foreground = ::tcgetpgrp(STDIN_FILENO);
  if (foreground <= 0 || ::kill(-foreground, 0) == 0 || errno != ESRCH) return;
  std::signal(SIGTTOU, SIG_IGN);
  ::tcsetpgrp(STDIN_FILENO, ::getpgrp());
}

}  // namespace

int run_in_pid_namespace(const SignalQueue& signals, const std::function<int()>& body) {
  abi::checked(::unshare(CLONE_NEWPID),
               "cannot make a PID namespace (see the sysctl user.max_pid_namespaces)");
  const bool had_terminal = ::tcgetpgrp(STDIN_FILENO) == ::getpgrp();
  Pipe lifeline;
  Child init([&] { act_as_init(lifeline); });
  Child child([&] {
    lifeline.writer = {};
    try {
      enter_mount_namespace();
      mount_own_proc();
      const int status = body();
      std::fflush(nullptr);
      ::_exit(status);
    } catch (const abi::Error& error) {
      complain(error.what());
    }
  });
  while (!child.status()) child.forward(signals.take());
  // The first process ends only after all the others.
  init.send(SIGKILL);
  init.wait();
  if (had_terminal) take_terminal_back();
  return shell_status(child.wait());
}

void kill_rest_of_namespace(pid_t spared) {
  // Elsewhere, this would reach processes that are not the run's.
  if (::getppid() != 0 || ::getpid() != kBodyPid) return;
  std::error_code unknown;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", unknown)) {
    const std::string name = entry.path().filename();
    pid_t pid = 0;
    std::from_chars(name.data(), name.data() + name.size(), pid);
    if (pid > kBodyPid && pid != spared) ::kill(pid, SIGKILL);
  }
}

}  // namespace urnic::cli
