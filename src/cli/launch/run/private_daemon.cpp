#include "cli/launch/run/private_daemon.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>

#include <array>

#include "cli/launch/process/environment.h"
#include "cli/output/run_log.h"

namespace urnic::cli {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kStartTimeout = 60s;
constexpr std::chrono::milliseconds kStopTimeout = 5s;

/// Runs in the daemon's process before it starts.
void detach_daemon(const abi::Fd& ready) {
  // Ctrl-C then reaches only the command, which may still need its devices to shut down.
  leave_process_group();
  // DPDK's drivers load libibverbs, and must get the real one.
  unload_shim();
  // The notification socket is for the command to use, if the command is a service.
  ::unsetenv("NOTIFY_SOCKET");
  abi::checked(::fcntl(ready.get(), F_SETFD, 0), "cannot pass a descriptor to urnicd");
  // Standard input and output belong to the command.
  ::dup2(run_log_file() ? run_log_file().get() : STDERR_FILENO, STDOUT_FILENO);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
}

Command with_descriptors(Command command, const abi::Fd& ready) {
  command.push_back(fmt::format("--ready-fd={}", ready.get()));
  if (run_log_file()) command.emplace_back("--log-fd=1");
  return command;
}

void report_daemon_end(int wait_status, const char* when) {
  complain(
      fmt::format("urnicd {} {}; --verbose shows its full log", describe_end(wait_status), when));
}

}  // namespace

PrivateDaemon::PrivateDaemon(const Command& command, const SignalQueue& signals)
    : process_(with_descriptors(command, ready_.writer), signals,
               [this] { detach_daemon(ready_.writer); }) {
  ready_.writer = {};
}

int PrivateDaemon::await_ready(const SignalQueue& signals) {
  while (true) {
    std::array<pollfd, 2> events{{{signals.fd(), POLLIN}, {ready_.reader.get(), POLLIN}}};
    const int count =
        TEMP_FAILURE_RETRY(::poll(events.data(), events.size(), kStartTimeout.count()));
    if (abi::checked(count, "cannot wait for urnicd") == 0) {
      throw abi::Error(ETIMEDOUT, "urnicd did not become ready; --verbose shows how far it gets");
    }
    if (events[0].revents != 0) {
      if (const uint32_t signal = signals.take().ssi_signo; signal != SIGCHLD) {
        return static_cast<int>(signal);
      }
    } else if ((events[1].revents & POLLIN) != 0) {
      return 0;
    } else {
      throw abi::Error(ECHILD, fmt::format("urnicd {} while starting; --verbose shows its full log",
                                           describe_end(process_.stop(kStopTimeout))));
    }
  }
}

void PrivateDaemon::report_early_end() {
  if (has_ended_early_ || !process_.status()) return;
  has_ended_early_ = true;
  report_daemon_end(*process_.status(), "while the command was running");
}

bool PrivateDaemon::stop() {
  const int status = process_.stop(kStopTimeout);
  if (!has_ended_early_ && status != 0) report_daemon_end(status, "as the run ended");
  return status == 0;
}

}  // namespace urnic::cli
