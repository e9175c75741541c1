// `urnic fabric`: the fabric's switches and ports, with their states and faults.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/table.h"
#include "config/fabric/quantities.h"

namespace urnic::cli {
namespace {

// clang-format off
constexpr Column kSwitchColumns[] = {
    {"SWITCH", "name"}, {"STATE", "state"}, {"BUFFER", "buffer"}, {"PFC", "pfc"}, {"ECN", "ecn"},
    {"TRUST", "trust"}, {"FAULT", "fault"}};
constexpr Column kFabricPortColumns[] = {
    {"PORT", "name"}, {"STATE", "state"}, {"RATE", "rate"}, {"DELAY", "delay"},
    {"QUEUE_BYTES", "queue_bytes"}, {"PAUSED", "paused"}, {"FAULT", "fault"}};
// clang-format on

Json priorities_cell(const Json& list) {
  if (list.empty()) return nullptr;
  if (list.size() == wire::kPriorities) return "all";
  return fmt::to_string(fmt::join(list.get<std::vector<unsigned>>(), ","));
}

Json fault_cell(const Json& members) {
  if (members.is_null()) return nullptr;
  fabric::Fault fault{.is_down = members.at("down").get<bool>(),
                      .added_delay = fabric::Time(members.at("added_delay_ns").get<int64_t>()),
                      .loss = members.at("loss").get<double>()};
  if (!members.at("rate_gbps").is_null()) fault.rate_gbps = members.at("rate_gbps").get<double>();
  return config::fault_text(fault);
}

Json switch_row(Json row) {
  row["buffer"] = config::size_text(row.at("buffer_bytes").get<uint64_t>());
  row["pfc"] = priorities_cell(row.at("pfc"));
  if (const Json ecn = row.at("ecn"); !ecn.is_null()) {
    row["ecn"] = fmt::format("{}-{},{}", config::size_text(ecn.at("min_bytes").get<uint64_t>()),
                             config::size_text(ecn.at("max_bytes").get<uint64_t>()),
                             config::chance_text(ecn.at("chance").get<double>()));
  }
  row["fault"] = fault_cell(row.at("fault"));
  return row;
}

Json fabric_port_row(Json row) {
  row["rate"] = config::rate_text(row.at("rate_gbps").get<double>());
  row["delay"] = config::delay_text(fabric::Time(row.at("delay_ns").get<int64_t>()));
  row["paused"] = priorities_cell(row.at("paused"));
  row["fault"] = fault_cell(row.at("fault"));
  return row;
}

void print_fabric_table(std::span<const Column> columns, const Json& items, Json (*row_of)(Json)) {
  Table table(columns);
  for (const Json& item : items) table.add(row_of(item));
  for (size_t i = 0; i < table.lines(); ++i) fmt::print("{}\n", table.line(i));
}

void show_fabric(const QueryOptions& query, const std::string& only) {
  Json request{{"command", "fabric.list"}};
  if (!only.empty()) request["switch"] = only;
  const Json parts = ask_daemon(query.socket, request);
  if (query.json) return fmt::print("{}\n", parts.dump(2));
  print_fabric_table(kSwitchColumns, parts.at("switches"), switch_row);
  fmt::print("\n");
  print_fabric_table(kFabricPortColumns, parts.at("ports"), fabric_port_row);
}

}  // namespace

void add_fabric_commands(CommandLine& line) {
  auto& only = line.make_options<std::string>();
  line.add_query("fabric", "List the fabric's switches and ports, with their faults",
                 [&only](const QueryOptions& query) { show_fabric(query, only); })
      .add_option("SWITCH", only, "Only this switch and its ports");
}

}  // namespace urnic::cli
