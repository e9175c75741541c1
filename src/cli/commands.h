// What the commands of `urnic` share, and those with no header of their own. Every command throws
// abi::Error when it fails.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace urnic::cli {

/// A program and its arguments. Never empty.
using Command = std::vector<std::string>;

/// `run` and `exec` pass on their command's status, so they keep this one for their own failures.
inline constexpr int kLauncherFailedStatus = 125;
/// The command succeeded, but a check that was asked for did not.
inline constexpr int kCheckFailedStatus = 66;

struct RunOptions {
  unsigned nodes = 2;
  std::optional<unsigned> lcores;
  std::optional<std::string> dma;
  std::vector<std::string> assignments;  ///< what follows each --set
  std::optional<std::string> flows;      ///< a rule file for every device
  std::optional<std::string> loss;       ///< as a rule's `chance`
  uint32_t seed = 0;
  std::optional<std::string> capture;
  std::optional<std::string> stats;
  std::optional<std::string> log;
  bool require_traffic = false;
  bool netns = false;
  bool no_explain = false;
  bool verbose = false;
};

/// What every command that asks a daemon takes.
struct QueryOptions {
  std::string socket;
  bool json = false;
};

struct StatsOptions {
  std::string device;  ///< empty for every device
  bool all = false;
  bool prometheus = false;
};

/// Returns the command's status, as a shell would give it.
int run_with_private_daemon(const RunOptions& options, const Command& command);
[[noreturn]] void exec_with_shim(const std::string& socket, const Command& command);

void show_devices(const QueryOptions& query);
void show_stats(const QueryOptions& query, const StatsOptions& options);
void show_prometheus_metrics(const QueryOptions& query, const StatsOptions& options);

}  // namespace urnic::cli
