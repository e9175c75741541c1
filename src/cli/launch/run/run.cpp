#include "cli/launch/run/run.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>

#include <array>
#include <future>
#include <nlohmann/json.hpp>

#include "abi/explanation.h"
#include "abi/socket.h"
#include "cli/client/capture_stream.h"
#include "cli/client/control_client.h"
#include "cli/input/rule_file.h"
#include "cli/launch/namespaces/mount_namespace.h"
#include "cli/launch/namespaces/network_namespace.h"
#include "cli/launch/namespaces/user_namespace.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/installation.h"
#include "cli/launch/process/process.h"
#include "cli/launch/run/private_directory.h"
#include "cli/launch/run/run_plan.h"
#include "cli/launch/run/run_report.h"
#include "cli/output/run_log.h"
#include "steering/language/language.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kStartTimeout = 60s;
constexpr std::chrono::milliseconds kStopTimeout = 5s;

/// Runs in the daemon's process before it starts.
void detach_daemon(const abi::Fd& ready) {
  // Ctrl-C then reaches only the command, which may still need its devices to shut down.
  ::setpgid(0, 0);
  std::signal(SIGTTOU, SIG_IGN);
  // DPDK's drivers load libibverbs, and must get the real one.
  unload_shim();
  // The notification socket is for the command to use, if the command is a service.
  ::unsetenv("NOTIFY_SOCKET");
  abi::checked(::fcntl(ready.get(), F_SETFD, 0), "cannot pass a descriptor to urnicd");
  // Standard input and output belong to the command.
  ::dup2(run_log_file() ? run_log_file().get() : STDERR_FILENO, STDOUT_FILENO);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
}

/// Returns 0 once the daemon is ready, or else the signal that interrupted the wait.
int await_ready(Child& daemon, const abi::Fd& ready, const SignalQueue& signals) {
  while (true) {
    std::array<pollfd, 2> events{{{signals.fd(), POLLIN}, {ready.get(), POLLIN}}};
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
                                           describe_end(daemon.stop(kStopTimeout))));
    }
  }
}

void export_devices(const std::vector<config::DeviceSettings>& devices) {
  const auto name = [](size_t node) { return fmt::format("URNIC{}_ADDR", node); };
  for (size_t node = 0; node < devices.size(); ++node) {
    set_variable(name(node), main_address(devices[node]).to_string());
  }
  // An enclosing run may have more devices, which the command cannot reach.
  for (size_t node = devices.size(); std::getenv(name(node).c_str()) != nullptr; ++node) {
    ::unsetenv(name(node).c_str());
  }
}

fs::path preloadable(const fs::path& shim, const PrivateDirectory& directory) {
  if (fits_in_preload(shim)) return shim;
  fs::path link = directory.outer_path() / kShimName;
  fs::create_symlink(shim, link);
  return link;
}

/// The terminal signals its whole foreground group, so the command has already had these signals.
bool came_from_keyboard(const signalfd_siginfo& signal) {
  return signal.ssi_code == SI_KERNEL &&
         (signal.ssi_signo == SIGINT || signal.ssi_signo == SIGQUIT);
}

void report_daemon_end(int wait_status, const char* when) {
  complain(
      fmt::format("urnicd {} {}; --verbose shows its full log", describe_end(wait_status), when));
}

std::optional<std::string> loss_rule(const RunOptions& options) {
  if (!options.loss) return std::nullopt;
  try {
    return to_string(steering::parse_rule(
        fmt::format("egress bth seed={} actions=drop chance={}", options.seed, *options.loss)));
  } catch (const steering::RuleError&) {
    throw abi::Error(
        EINVAL, fmt::format("--loss: expected 0% to 100%, with the sign, not '{}'", *options.loss));
  }
}

/// Writes the capture on a thread of its own.
class RunCapture {
 public:
  RunCapture(const fs::path& socket, const std::string& file) : stream_(socket, {.file = file}) {}

  /// Call this only after the command has been forked.
  void start() {
    copying_ = std::async(std::launch::async, [this] { return stream_.copy(); });
  }
  /// False if the file is incomplete.
  bool finish() {
    stream_.stop();
    try {
      warn_of_missed(copying_.get());
      return true;
    } catch (const abi::Error& error) {
      complain(error.what());
      return false;
    }
  }
  ~RunCapture() { stream_.stop(); }

 private:
  CaptureStream stream_;
  std::future<CaptureStream::Totals> copying_;
};

/// Forwards signals until the command ends, has `conclude` turn its status into the run's, and then
/// stops the daemon.
int supervise(Child& command, Child& daemon, const SignalQueue& signals,
              const std::function<int(int)>& conclude) {
  bool daemon_alive = true;
  while (true) {
    const std::optional<int> command_status = command.status();
    if (daemon_alive && daemon.status()) {
      daemon_alive = false;
      report_daemon_end(*daemon.status(), "while the command was running");
    }
    if (command_status) {
      const int status = conclude(shell_status(*command_status));
      const int daemon_status = daemon.stop(kStopTimeout);
      if (daemon_alive && daemon_status != 0) report_daemon_end(daemon_status, "as the run ended");
      const bool is_log_cut_short = run_log_file() && daemon_status != 0;
      return status == 0 && is_log_cut_short ? kLauncherFailedStatus : status;
    }
    const signalfd_siginfo signal = signals.take();
    if (signal.ssi_signo != SIGCHLD && !came_from_keyboard(signal)) {
      command.send(static_cast<int>(signal.ssi_signo));
    }
  }
}

}  // namespace

int run_with_private_daemon(const RunOptions& options, const Command& command) {
  const RunPlan plan(options);
  const RunReport report(options, plan.rule_files());
  const fs::path urnicd = find_daemon();
  const fs::path shim = find_shim();
  std::optional<RuleFile> flows;
  if (options.flows) flows.emplace(*options.flows);
  const std::optional<std::string> loss = loss_rule(options);
  if (options.capture == "-") {
    throw abi::Error(EINVAL, "--capture needs a file, because standard output is the command's");
  }
  const SignalQueue signals;
  if (options.netns) enter_private_network(plan.devices(), signals);
  // The socket is removed with this directory, even if the daemon is killed.
  const bool admits_others = can_change_user();
  const PrivateDirectory directory(admits_others);
  const fs::path config = directory.path() / "urnicd.toml";
  const fs::path socket = directory.path() / "control.sock";
  plan.write_config(config, admits_others);

  std::array<int, 2> pipe{};
  abi::checked(::pipe2(pipe.data(), O_CLOEXEC), "cannot create a pipe");
  const abi::Fd ready_reader(pipe[0]);
  abi::Fd ready_writer(pipe[1]);
  Command daemon_command{urnicd,
                         "--config",
                         config,
                         "--socket",
                         socket,
                         "--ready-fd",
                         std::to_string(ready_writer.get())};
  if (options.log) daemon_command.emplace_back("--log-fd=1");
  Child daemon(daemon_command, signals, [&] { detach_daemon(ready_writer); });
  ready_writer = {};
  if (const int signal = await_ready(daemon, ready_reader, signals)) return 128 + signal;
  for (const config::DeviceSettings& device : plan.devices()) {
    if (flows) flows->load(socket, device.name);
    if (!loss) continue;
    ask_daemon(socket, {{"command", "flow.add"}, {"device", device.name}, {"rule", *loss}});
  }
  const std::unique_ptr<Child> file_server = options.netns ? enter_private_mounts(socket) : nullptr;
  std::optional<RunCapture> capture;
  if (options.capture) capture.emplace(socket, *options.capture);

  load_shim(preloadable(shim, directory), socket);
  if (admits_others) set_variable(abi::kSocketKeyVariable, directory.share(socket).filename());
  export_devices(plan.devices());
  if (options.no_explain || std::getenv(abi::kExplainVariable) == nullptr) {
    set_variable(abi::kExplainVariable, options.no_explain ? "0" : "1");
  }
  Child child(command, signals);
  if (capture) capture->start();
  return supervise(child, daemon, signals, [&](int status) {
    const bool captured = !capture || capture->finish();
    return report.finish(socket, status == 0 && !captured ? kLauncherFailedStatus : status);
  });
}

}  // namespace urnic::cli
