#include "cli/launch/namespaces/pid_namespace.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/prctl.h>

#include <charconv>
#include <cstdio>

#include "cli/launch/namespaces/mount_namespace.h"
#include "cli/launch/namespaces/mounts.h"
#include "cli/launch/process/terminal_job.h"
#include "cli/output/run_log.h"

namespace urnic::cli {
namespace {

constexpr pid_t kBodyPid = 2;  ///< it comes after the first process

/// The namespace's first process. It adopts the orphans, and ends when `lifeline` closes.
void act_as_init(Pipe& lifeline, const std::filesystem::path& directory) {
  lifeline.writer = {};
  // It must outlast a parent that is killed, alone or with its group, to remove the directory.
  ::prctl(PR_SET_PDEATHSIG, 0);
  leave_process_group();
  // The kernel then reaps the orphans.
  std::signal(SIGCHLD, SIG_IGN);
  char unused = 0;
  TEMP_FAILURE_RETRY(::read(lifeline.reader.get(), &unused, sizeof(unused)));
  std::error_code ignored;
  std::filesystem::remove_all(directory, ignored);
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

}  // namespace

int run_in_pid_namespace(const SignalQueue& signals, const std::filesystem::path& directory,
                         const std::function<int()>& body) {
  abi::checked(::unshare(CLONE_NEWPID),
               "cannot make a PID namespace (see the sysctl user.max_pid_namespaces)");
  const bool had_terminal = ::tcgetpgrp(STDIN_FILENO) == ::getpgrp();
  const bool is_terminal_job = is_whole_terminal_job();
  Pipe lifeline;
  Child init([&] { act_as_init(lifeline, directory); });
  Child child([&] {
    lifeline.writer = {};
    if (is_terminal_job) ::setpgid(0, 0);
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
  // A signal from the keyboard may have come before there was a child to have it too.
  if (const int signal = signals.take_waiting()) child.send(signal);
  if (is_terminal_job) supervise_as_terminal_job(child, signals);
  while (!child.status()) child.forward(signals.take());
  // The first process ends only after all the others.
  init.send(SIGKILL);
  init.wait();
  if (had_terminal) take_terminal_back();
  return shell_status(child.wait());
}

void leave_outer_process_group() {
  if (::getpgrp() != ::getpid()) leave_process_group();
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
