// `urnic neighbour`: the MAC addresses that ARP and NDP have resolved.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/fields.h"

namespace urnic::cli {
namespace {

void show_neighbours(const QueryOptions& query, const std::string& device) {
  const Json table = ask_daemon(query.socket, request_for("neighbour.list", device));
  if (query.json) return fmt::print("{}\n", table.dump(2));
  for (const Json& entry : table) {
    if (device.empty()) fmt::print("{}: ", entry.at("device").get<std::string>());
    fmt::print("{} {}\n", entry.at("address").get<std::string>(),
               fields(entry, {"mac", "expires_in_ms"}));
  }
}

}  // namespace

void add_neighbour_commands(CommandLine& line) {
  auto& device = line.make_options<std::string>();
  CLI::App& neighbour =
      line.add_query("neighbour", "List the MAC addresses that a device has learned",
                     [&device](const QueryOptions& query) { show_neighbours(query, device); });
  neighbour.add_option("DEVICE", device, "Only this device's");
}

}  // namespace urnic::cli
