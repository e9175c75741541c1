#include "cli/launch/process/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <cstring>

namespace urnic::cli {
namespace {

/// The terminal signals its whole foreground group, so a child has already had these signals.
bool came_from_keyboard(const signalfd_siginfo& signal) {
  return signal.ssi_code == SI_KERNEL &&
         (signal.ssi_signo == SIGINT || signal.ssi_signo == SIGQUIT);
}

}  // namespace

void replace_process(const Command& command) {
  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  ::execvp(arguments[0], arguments.data());

  const int code = errno;
  std::fprintf(stderr, "urnic: cannot run '%s': %s\n", arguments[0], std::strerror(code));
  ::_exit(code == ENOENT ? 127 : 126);
}

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string describe_end(int wait_status) {
  if (WIFEXITED(wait_status)) return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  const char* name = ::sigabbrev_np(WTERMSIG(wait_status));
  return name != nullptr ? fmt::format("was killed by SIG{}", name)
                         : fmt::format("was killed by signal {}", WTERMSIG(wait_status));
}

void leave_process_group() {
  ::setpgid(0, 0);
  // The process may still write to the terminal.
  std::signal(SIGTTOU, SIG_IGN);
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  abi::checked(::pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe");
  reader = abi::Fd(ends[0]);
  writer = abi::Fd(ends[1]);
}

// If SIGCHLD were inherited as ignored, the kernel would discard the children's statuses.
SignalQueue::SignalQueue() : original_child_handler_(std::signal(SIGCHLD, SIG_DFL)) {
  sigset_t held;
  sigemptyset(&held);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM}) {
    sigaddset(&held, signal);
  }
  fd_ = abi::Fd(abi::checked(::signalfd(-1, &held, SFD_CLOEXEC), "cannot watch for signals"));
  sigaddset(&held, SIGPIPE);
  ::sigprocmask(SIG_BLOCK, &held, &original_mask_);
}

signalfd_siginfo SignalQueue::take() const {
  signalfd_siginfo signal{};
  abi::checked(TEMP_FAILURE_RETRY(::read(fd_.get(), &signal, sizeof(signal))),
               "cannot wait for a signal");
  return signal;
}

int SignalQueue::take_waiting() const {
  for (pollfd event{fd_.get(), POLLIN}; ::poll(&event, 1, 0) > 0;) {
    if (const uint32_t signal = take().ssi_signo; signal != SIGCHLD)
      return static_cast<int>(signal);
  }
  return 0;
}

void SignalQueue::restore() const {
  std::signal(SIGCHLD, original_child_handler_);
  ::sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
}

Child::Child(const std::function<void()>& body) {
  const pid_t parent = ::getpid();
  pid_ = abi::checked(::fork(), "cannot start a process");
  if (pid_ != 0) return;

  // Nothing may unwind from here: the destructors above belong to the parent.
  try {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    // The parent has no number if the child is in a new PID namespace.
    if (::getppid() == parent || ::getppid() == 0) body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "urnic: %s\n", error.what());
  }
  ::_exit(kLauncherFailedStatus);
}

Child::Child(const Command& command, const SignalQueue& signals,
             const std::function<void()>& prepare)
    : Child([&] {
        if (prepare) prepare();
        signals.restore();
        replace_process(command);
      }) {}

void Child::send(int signal) const {
  if (!status_) ::kill(pid_, signal);
}

void Child::forward(const signalfd_siginfo& signal) const {
  if (signal.ssi_signo != SIGCHLD && !came_from_keyboard(signal)) {
    send(static_cast<int>(signal.ssi_signo));
  }
}

std::optional<int> Child::status() {
  reap(WNOHANG);
  return status_;
}

int Child::wait() {
  reap(0);
  return status_.value_or(0);
}

int Child::stop(std::chrono::milliseconds timeout) {
  using Clock = std::chrono::steady_clock;
  send(SIGTERM);
  const auto deadline = Clock::now() + timeout;
  while (!status() && Clock::now() < deadline) ::usleep(2000);
  kill();
  return status_.value_or(0);
}

void Child::reap(int flags) {
  int status = 0;
  if (!status_ && TEMP_FAILURE_RETRY(::waitpid(pid_, &status, flags)) == pid_) status_ = status;
}

void Child::kill() {
  send(SIGKILL);
  reap(0);
}

}  // namespace urnic::cli
