#include "cli/launch/run/run.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "abi/explanation.h"
#include "abi/socket.h"
#include "cli/check/check.h"
#include "cli/client/control_client.h"
#include "cli/input/rule_file.h"
#include "cli/launch/cluster/cluster.h"
#include "cli/launch/namespaces/mount_namespace.h"
#include "cli/launch/namespaces/network_namespace.h"
#include "cli/launch/namespaces/pid_namespace.h"
#include "cli/launch/namespaces/user_namespace.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/installation.h"
#include "cli/launch/run/private_daemon.h"
#include "cli/launch/run/private_directory.h"
#include "cli/launch/run/run_capture.h"
#include "cli/launch/run/run_plan.h"
#include "cli/launch/run/run_report.h"
#include "cli/output/run_log.h"
#include "steering/language/language.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> loss_rule(const RunOptions& options) {
  if (!options.loss) return std::nullopt;
  try {
    return to_string(steering::parse_rule(fmt::format("egress bth seed={} actions=drop chance={}",
                                                      options.seed.value_or(0), *options.loss)));
  } catch (const steering::RuleError&) {
    throw abi::Error(
        EINVAL, fmt::format("--loss: expected 0% to 100%, with the sign, not '{}'", *options.loss));
  }
}

/// Returns the process that serves the devices' files, if there is one.
std::unique_ptr<Child> enter_netns_mounts(const fs::path& socket) {
  const auto warn = [](const std::string& warning) { remark("--netns: " + warning); };
  try {
    enter_mount_namespace();
  } catch (const abi::Error& error) {
    warn(fmt::format("{}, so /sys and /dev are the machine's", error.what()));
    return nullptr;
  }
  return mount_device_files(socket, KernelDevices::kShown, warn);
}

/// Forwards signals until the command ends, and returns its status.
int supervise(Child& command, PrivateDaemon& daemon, const SignalQueue& signals) {
  while (true) {
    const std::optional<int> status = command.status();
    daemon.report_early_end();
    if (status) return shell_status(*status);
    command.forward(signals.take());
  }
}

/// One run. Its constructor checks all that can be checked before anything is started.
class Run {
 public:
  Run(const RunOptions& options, const Command& command)
      : options_(options),
        command_(command),
        plan_(options),
        report_(options, command, plan_.rule_files()) {
    if (options.flows) flows_.emplace(*options.flows);
    if (options.capture == "-") {
      throw abi::Error(EINVAL, "--capture needs a file, because standard output is the command's");
    }
    if (options.check.enabled) check_.emplace(options.check, options.seed.value_or(0));
  }

  [[nodiscard]] int execute();

 private:
  /// Starts the daemon and then the command, and stops both.
  [[nodiscard]] int execute_in(const PrivateDirectory& directory, const SignalQueue& signals);
  void install_rules(const fs::path& socket) const;
  void prepare_environment(const PrivateDirectory& directory, const fs::path& socket);

  const RunOptions& options_;
  const Command& command_;
  const RunPlan plan_;
  const RunReport report_;
  const fs::path urnicd_ = find_daemon();
  const fs::path shim_ = find_shim();
  const std::optional<std::string> loss_ = loss_rule(options_);
  std::optional<RuleFile> flows_;
  std::optional<Check> check_;
};

int Run::execute() {
  const SignalQueue signals;
  if (const char* option = options_.namespace_option()) {
    enter_network_namespace_as_root(option, signals);
  }
  // The sockets are removed with this directory, even if the daemon is killed.
  const PrivateDirectory directory(can_change_user());
  if (options_.makes_cluster()) {
    return run_in_pid_namespace(signals, directory.outer_path(),
                                [&] { return execute_in(directory, signals); });
  }
  if (options_.netns) add_private_interfaces(plan_.devices());
  return execute_in(directory, signals);
}

int Run::execute_in(const PrivateDirectory& directory, const SignalQueue& signals) {
  const fs::path config = directory.path() / "urnicd.toml";
  const fs::path socket = directory.path() / "control.sock";
  plan_.write_config(config, directory.admits_others());
  PrivateDaemon daemon({urnicd_, "--config", config, "--socket", socket}, signals);
  if (const int signal = daemon.await_ready(signals)) return 128 + signal;
  install_rules(socket);

  std::vector<fs::path> socket_names{socket};
  if (directory.admits_others()) socket_names.push_back(directory.share(socket));
  std::optional<Cluster> cluster;
  std::unique_ptr<Child> file_server;
  if (options_.makes_cluster()) {
    cluster.emplace(plan_.hosts(), directory, socket_names);
  } else if (options_.netns) {
    file_server = enter_netns_mounts(socket);
  }
  std::optional<RunCapture> capture;
  if (options_.capture) capture.emplace(socket, *options_.capture);

  prepare_environment(directory, socket);
  if (directory.admits_others()) {
    set_variable(abi::kSocketKeyVariable, socket_names.back().filename());
  }
  // The command would never get a Ctrl-C that came before it.
  if (const int signal = signals.take_waiting()) return 128 + signal;
  Child child(command_, signals, [&] {
    if (cluster) cluster->enter_first_host();
  });
  if (cluster) leave_outer_process_group();
  if (check_) check_->start();
  if (capture) capture->start();
  const int command_status = supervise(child, daemon, signals);

  int status = command_status;
  if (capture && !capture->finish() && status == 0) status = kLauncherFailedStatus;
  status = report_.finish(socket, status);
  const int verdict = check_ ? check_->finish(command_status) : 0;
  if (status == 0) status = verdict;
  // Programs that are still running would complain of the daemon's end.
  if (cluster) kill_rest_of_namespace(daemon.pid());
  const bool is_log_cut_short = !daemon.stop() && run_log_file();
  return status == 0 && is_log_cut_short ? kLauncherFailedStatus : status;
}

void Run::install_rules(const fs::path& socket) const {
  for (const config::DeviceSettings& device : plan_.devices()) {
    if (flows_) flows_->load(socket, device.name);
    if (!loss_) continue;
    ask_daemon(socket, {{"command", "flow.add"}, {"device", device.name}, {"rule", *loss_}});
  }
}

void Run::prepare_environment(const PrivateDirectory& directory, const fs::path& socket) {
  load_shim(directory.preloadable(shim_), socket);
  if (check_) {
    check_->listen(directory);
    load_heap_hooks(directory.preloadable(find_heap_hooks()));
  } else {
    // An enclosing run may be checked.
    unload_checker();
  }
  export_addresses(main_addresses(plan_.devices()));
  if (options_.no_explain || std::getenv(abi::kExplainVariable) == nullptr) {
    set_variable(abi::kExplainVariable, options_.no_explain ? "0" : "1");
  }
}

}  // namespace

int run_with_private_daemon(const RunOptions& options, const Command& command) {
  return Run(options, command).execute();
}

}  // namespace urnic::cli
