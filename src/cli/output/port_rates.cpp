#include "cli/output/port_rates.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

namespace urnic::cli {
namespace {

double seconds_between(const Json& before, const Json& now, const char* key) {
  const int64_t nanoseconds = now.at(key).get<int64_t>() - before.at(key).get<int64_t>();
  return static_cast<double>(std::max<int64_t>(nanoseconds, 1)) / 1e9;
}

Json rates_of_port(const Json& before, const Json& now, double seconds) {
  const auto rate = [&](const std::string& counter) {
    const auto count = [&](const Json& port) {
      return port.at("counters").at(counter).get<double>();
    };
    return (count(now) - count(before)) / seconds;
  };
  const auto percent_of_time = [&](const char* counter) {
    return std::min(std::round(rate(counter) / 1e9 * 1000) / 10, 100.0);
  };
  double drops = 0;
  for (const auto& counter : now.at("counters").items()) {
    if (counter.key().starts_with("drop_")) drops += rate(counter.key());
  }
  return {{"port", now.at("name")},
          {"state", now.at("state")},
          {"tx_bits_per_s", 8 * rate("tx_bytes")},
          {"rx_bits_per_s", 8 * rate("rx_bytes")},
          {"busy_percent", percent_of_time("tx_busy_ns")},
          {"queue_bytes", now.at("queue_bytes")},
          {"marks_per_s", rate("ecn_marked")},
          {"pauses_per_s", rate("tx_pause_frames")},
          {"paused_percent", percent_of_time("paused_ns")},
          {"drops_per_s", drops}};
}

}  // namespace

Json port_rates(const Json& before, const Json& now, size_t limit, bool with_idle) {
  const double seconds = seconds_between(before, now, "fabric_ns");
  // A port that is paused holds traffic up as much as one that is busy.
  std::multimap<std::pair<double, double>, Json, std::greater<>> by_load;
  size_t active = 0;
  for (size_t index = 0; index < now.at("ports").size(); ++index) {
    const Json& earlier = before.at("ports").at(index);
    const Json& port = now.at("ports").at(index);
    const bool is_active = port.at("counters") != earlier.at("counters");
    active += is_active ? 1 : 0;
    if (!is_active && !with_idle && port.at("state") == "up") continue;
    Json row = rates_of_port(earlier, port, seconds);
    const std::pair load(
        row.at("busy_percent").get<double>() + row.at("paused_percent").get<double>(),
        row.at("tx_bits_per_s").get<double>());
    by_load.emplace(load, std::move(row));
  }
  Json rows = Json::array();
  for (auto& [load, row] : by_load) {
    if (rows.size() < limit) rows.push_back(std::move(row));
  }
  return {{"seconds", seconds},
          {"slowdown", std::max(seconds_between(before, now, "wall_ns") / seconds, 1.0)},
          {"active_ports", active},
          {"ports", std::move(rows)}};
}

}  // namespace urnic::cli
