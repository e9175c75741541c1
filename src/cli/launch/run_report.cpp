#include "cli/launch/run_report.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "abi/causes.h"
#include "cli/control_client.h"
#include "cli/launch/run_log.h"
#include "cli/launch/traffic_check.h"

namespace urnic::cli {
namespace {

/// Each output empties its file, so no other option may name that.
void check_files_differ(const RunOptions& options) {
  std::map<std::filesystem::path, const char*> users;
  for (const auto& [option, path] :
       {std::pair("--flows", options.flows), std::pair("--capture", options.capture),
        std::pair("--stats", options.stats), std::pair("--log", options.log)}) {
    std::error_code unknown;
    if (!path || std::filesystem::is_other(*path, unknown)) continue;
    const auto real =
        std::filesystem::weakly_canonical(std::filesystem::absolute(*path, unknown), unknown);
    if (unknown) continue;
    if (const auto [first, is_new] = users.emplace(real, option); !is_new) {
      throw abi::Error(EINVAL, fmt::format("{} and {} both name '{}'; give each a file of its own",
                                           first->second, option, *path));
    }
  }
}

Json ask_for_stats(const std::string& socket) {
  try {
    return ask_daemon(socket, {{"command", "stats"}});
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(), fmt::format("--stats has nothing to write: {}", error.what()));
  }
}

/// Those of processes that did not print them, because they crashed, were killed or succeeded.
void show_withheld_lines(const std::string& socket) {
  try {
    for (const Json& line : ask_daemon(socket, {{"command", "withheld"}})) {
      remark(abi::recalled(line.get<std::string>()));
    }
  } catch (const abi::Error&) {  // NOLINT(bugprone-empty-catch): the daemon's end is reported.
  }
}

}  // namespace

RunReport::RunReport(const RunOptions& options) : options_(options) {
  check_files_differ(options);
  if (options.stats) stats_.emplace("--stats", *options.stats);
  if (options.log) open_run_log(*options.log);
}

int RunReport::finish(const std::string& socket, int status) const {
  if (status != 0) show_withheld_lines(socket);
  try {
    if (stats_) stats_->write(ask_for_stats(socket).dump(2) + '\n');
    if (status != 0 || !options_.require_traffic) return status;
    const std::optional<std::string> reason = explain_missing_traffic(socket, options_.netns);
    if (!reason) return status;
    show_withheld_lines(socket);
    complain(
        fmt::format("--require-traffic: the command succeeded with no RoCE traffic: {}", *reason));
    return kCheckFailedStatus;
  } catch (const abi::Error& error) {
    complain(error.what());
    return status != 0 ? status : kLauncherFailedStatus;
  }
}

}  // namespace urnic::cli
