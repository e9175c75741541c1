// `urnic stats`: the devices' counters.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "abi/copy_reasons.h"
#include "abi/error.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/prometheus.h"

namespace urnic::cli {
namespace {

struct StatsOptions {
  std::string device;  ///< empty for every device
  bool all = false;
  bool prometheus = false;
};

void print_registered_memory(const Json& memory, bool shows_zeros) {
  const auto shared = memory.at("shared_bytes").get<uint64_t>();
  const auto copied = memory.at("copied_bytes").get<uint64_t>();
  const auto lost = memory.at("lost_bytes").get<uint64_t>();
  if (shared == 0 && copied == 0 && lost == 0 && !shows_zeros) return;

  fmt::print("  registered memory:\n");
  fmt::print("    {:<36} {:>16}\n", "shared_bytes", shared);
  fmt::print("    {:<36} {:>16}\n", "copied_bytes", copied);
  for (const abi::CopyReasonInfo& info : abi::kCopyReasonTable) {
    const uint64_t bytes = memory.at("copied_because").value(std::string(info.name), uint64_t{0});
    if (bytes == 0 && !shows_zeros) continue;
    fmt::print("      {:<34} {:>16}  {}\n", info.name, bytes, info.explanation);
  }
  if (lost != 0 || shows_zeros) {
    fmt::print("    {:<36} {:>16}  The pages were unmapped, and could not be kept\n", "lost_bytes",
               lost);
  }
}

void show_prometheus_metrics(const QueryOptions& query, const StatsOptions& options) {
  if (query.json) throw abi::Error(EINVAL, "--json and --prometheus are two formats; choose one");
  // Both queries come first, so that a failure prints nothing.
  const Json devices = ask_daemon(query.socket, request_for("device.list", options.device));
  const Json stats = ask_daemon(query.socket, request_for("stats", options.device));
  print_prometheus_metrics(devices, stats);
}

void show_stats(const QueryOptions& query, const StatsOptions& options) {
  if (options.prometheus) return show_prometheus_metrics(query, options);
  const Json devices = ask_daemon(query.socket, request_for("stats", options.device));
  if (query.json) return fmt::print("{}\n", devices.dump(2));

  for (const Json& device : devices) {
    std::string rows;
    for (const auto& counter : device.at("counters").items()) {
      const auto count = counter.value().get<uint64_t>();
      if (count != 0 || options.all)
        rows += fmt::format("    {:<36} {:>16}\n", counter.key(), count);
    }
    fmt::print("{}:\n{}", device.at("name").get<std::string>(),
               rows.empty() ? "    every counter is zero\n" : rows);
    print_registered_memory(device.at("memory"), options.all);
  }
}

}  // namespace

void add_stats_commands(CommandLine& line) {
  auto& options = line.make_options<StatsOptions>();
  CLI::App& stats = line.add_query("stats", "Show counters", [&options](const QueryOptions& query) {
    show_stats(query, options);
  });
  stats.add_option("DEVICE", options.device, "Only this device's");
  stats.add_flag("--all", options.all, "Include counters that are zero");
  stats.add_flag("--prometheus", options.prometheus, "Print them all in Prometheus's text format");
}

}  // namespace urnic::cli
