// `urnic stats`: the counters of devices, and of a fabric's switches and ports.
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
  std::string device;  ///< or a switch or a port; empty for all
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
  const Json stats = ask_daemon(query.socket, request_for("stats", options.device));
  if (stats.empty() || is_device(stats.front())) {
    const Json devices = ask_daemon(query.socket, request_for("device.list", options.device));
    print_prometheus_metrics(devices, stats);
  }
  if (const Json* fabric = fabric_in(stats)) print_prometheus_fabric(*fabric);
}

/// Empty if every counter is zero, unless it `shows_zeros`.
std::string counter_rows(const Json& counters, bool shows_zeros) {
  std::string rows;
  for (const auto& counter : counters.items()) {
    const auto count = counter.value().get<uint64_t>();
    if (count != 0 || shows_zeros) rows += fmt::format("    {:<36} {:>16}\n", counter.key(), count);
  }
  return rows;
}

void print_counter_rows(const Json& owner, const std::string& rows) {
  fmt::print("{}:\n{}", owner.at("name").get<std::string>(),
             rows.empty() ? "    every counter is zero\n" : rows);
}

/// A port whose counters are all zero is left out, unless it was asked for by name.
void print_port_counters(const Json& port, const StatsOptions& options) {
  Json counters = port.at("counters");
  for (const char* gauge : {"queue_bytes", "peak_queue_bytes"}) counters[gauge] = port.at(gauge);
  const Json& packets = port.at("by_priority").at("tx_packets");
  for (size_t priority = 0; priority < packets.size(); ++priority) {
    counters[fmt::format("tx_prio{}_packets", priority)] = packets[priority];
  }
  const std::string rows = counter_rows(counters, options.all);
  if (!rows.empty() || port.at("name") == options.device) print_counter_rows(port, rows);
}

void show_stats(const QueryOptions& query, const StatsOptions& options) {
  if (options.prometheus) return show_prometheus_metrics(query, options);
  const Json stats = ask_daemon(query.socket, request_for("stats", options.device));
  if (query.json) return fmt::print("{}\n", stats.dump(2));

  // The item of a port only repeats the port's counters.
  if (options.device.find(':') == std::string::npos) {
    for (const Json& item : stats) {
      print_counter_rows(item, counter_rows(item.at("counters"), options.all));
      if (is_device(item)) print_registered_memory(item.at("memory"), options.all);
    }
  }
  if (const Json* fabric = fabric_in(stats)) {
    for (const Json& port : fabric->at("ports")) print_port_counters(port, options);
  }
}

}  // namespace

void add_stats_commands(CommandLine& line) {
  auto& options = line.make_options<StatsOptions>();
  CLI::App& stats = line.add_query("stats", "Show counters", [&options](const QueryOptions& query) {
    show_stats(query, options);
  });
  stats.add_option("DEVICE", options.device,
                   "Only this device's, or a switch's or port's such as leaf0:spine0");
  stats.add_flag("--all", options.all, "Include counters that are zero");
  stats.add_flag("--prometheus", options.prometheus, "Print them all in Prometheus's text format");
}

}  // namespace urnic::cli
