// `urnic stats`
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/control_client.h"

namespace urnic::cli {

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
  }
}

}  // namespace urnic::cli
