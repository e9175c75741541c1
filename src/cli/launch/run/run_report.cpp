#include "cli/launch/run/run_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "abi/causes.h"
#include "cli/client/control_client.h"
#include "cli/launch/run/traffic_check.h"
#include "cli/output/named_files.h"
#include "cli/output/run_log.h"

namespace urnic::cli {
namespace {

void check_files_differ(const RunOptions& options, const std::vector<std::string>& rule_files) {
  NamedFiles files;
  for (const std::string& path : rule_files) files.add_input("--set device.flow_file", path);
  files.add_input("--fabric", options.fabric);
  files.add_input("--flows", options.flows);
  files.add_output("--capture", options.capture);
  files.add_output("--stats", options.stats);
  files.add_output("--log", options.log);
  if (options.report) {
    for (const std::string& path : FabricReport::files_of(*options.report)) {
      files.add_output("--report", path);
    }
  }
  options.check.add_files_to(files);
}

void require_daemon_for(const char* option, const std::string& socket) {
  try {
    check_daemon(socket);
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(),
                     fmt::format("{} has nothing to write: {}", option, error.what()));
  }
}

/// Prints the explanations that processes held back, because they crashed, were killed or
/// succeeded.
void show_withheld_lines(const std::string& socket) {
  try {
    for (const Json& line : ask_daemon(socket, {{"command", "withheld"}})) {
      remark(abi::recalled(line.get<std::string>()));
    }
  } catch (const abi::Error&) {  // NOLINT(bugprone-empty-catch): the daemon's end is reported.
  }
}

}  // namespace

RunReport::RunReport(const RunOptions& options, const Command& command,
                     const std::vector<std::string>& rule_files)
    : options_(options), command_(command) {
  check_files_differ(options, rule_files);
  if (options.stats) stats_.emplace("--stats", *options.stats);
  if (options.report) fabric_report_.emplace(*options.report);
  if (options.log) open_run_log(*options.log);
}

void RunReport::write_stats(const std::string& socket) const {
  if (!stats_) return;
  require_daemon_for("--stats", socket);
  stats_->write(ask_daemon(socket, {{"command", "stats"}}).dump(2) + '\n');
}

void RunReport::report_on_fabric(const std::string& socket) const {
  if (!options_.has_fabric()) return;
  if (fabric_report_) {
    require_daemon_for("--report", socket);
    fabric_report_->write(socket, fmt::to_string(fmt::join(command_, " ")));
  }
  try {
    if (const std::optional<std::string> slowdown = describe_slowdown(socket)) announce(*slowdown);
  } catch (const abi::Error&) {  // NOLINT(bugprone-empty-catch): the daemon's end is reported.
  }
}

int RunReport::finish(const std::string& socket, int status) const {
  if (status != 0) show_withheld_lines(socket);
  // If one file cannot be written, the other still is.
  for (const auto write : {&RunReport::write_stats, &RunReport::report_on_fabric}) {
    try {
      (this->*write)(socket);
    } catch (const abi::Error& error) {
      complain(error.what());
      if (status == 0) status = kLauncherFailedStatus;
    }
  }
  if (status != 0 || !options_.require_traffic) return status;
  try {
    const std::optional<std::string> reason =
        explain_missing_traffic(socket, options_.namespace_option() != nullptr);
    if (!reason) return status;
    show_withheld_lines(socket);
    complain(
        fmt::format("--require-traffic: the command succeeded with no RoCE traffic: {}", *reason));
    return kCheckFailedStatus;
  } catch (const abi::Error& error) {
    complain(error.what());
    return kLauncherFailedStatus;
  }
}

}  // namespace urnic::cli
