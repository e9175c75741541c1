// Child processes, and the signals that arrive while they run.
#pragma once

#include <sys/signalfd.h>
#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <string>

#include "abi/fd.h"
#include "cli/launch/process/command.h"

namespace urnic::cli {

/// Becomes `command`, or says why not and exits as a shell does: 127 if it is missing, else 126.
[[noreturn]] void replace_process(const Command& command);

/// The exit code in a status from waitpid, or 128 plus the signal.
int shell_status(int wait_status);
/// "exited with status 1" or "was killed by SIGSEGV".
std::string describe_end(int wait_status);

/// Keeps the signals of the terminal, and those for the whole process group, from this process.
void leave_process_group();

/// Both ends close on exec.
struct Pipe {
  Pipe();

  abi::Fd reader;
  abi::Fd writer;
};

/// Holds back SIGCHLD and the signals that would end this process, for the rest of its life, so
/// that it always gets to clean up.
class SignalQueue {
 public:
  SignalQueue();

  /// Readable while a signal is waiting.
  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] signalfd_siginfo take() const;
  /// The first signal other than SIGCHLD that is waiting, or 0. Never blocks.
  [[nodiscard]] int take_waiting() const;
  /// Gives a forked child the signal state that this process started with.
  void restore() const;

 private:
  sigset_t original_mask_{};
  sighandler_t original_child_handler_;
  abi::Fd fd_;
};

/// A process that outlives neither this object nor this process.
class Child {
 public:
  /// Runs `body` in a copy of this process, which keeps the signals that this one holds back.
  explicit Child(const std::function<void()>& body);
  /// `prepare` runs in the child, just before it becomes `command`.
  Child(const Command& command, const SignalQueue& signals,
        const std::function<void()>& prepare = {});
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill(); }

  [[nodiscard]] pid_t pid() const { return pid_; }
  void send(int signal) const;
  /// Passes on a signal that this process has taken, unless it is not meant for the child or the
  /// child has had it too.
  void forward(const signalfd_siginfo& signal) const;
  /// Its status from waitpid, once it has ended. Never blocks.
  std::optional<int> status();
  /// Its status from waitpid, however long that takes.
  int wait();
  /// Sends SIGTERM, then SIGKILL after `timeout`. Returns the status from waitpid.
  int stop(std::chrono::milliseconds timeout);

 private:
  void reap(int flags);
  void kill();

  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace urnic::cli
