// `urnic device`: the devices, with their GIDs and routes.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/fields.h"

namespace urnic::cli {
namespace {

void show_devices(const QueryOptions& query) {
  const Json devices = ask_daemon(query.socket, {{"command", "device.list"}});
  if (query.json) return fmt::print("{}\n", devices.dump(2));

  for (const Json& device : devices) {
    fmt::print("{}: {}\n    {}\n", device.at("name").get<std::string>(),
               fields(device, {"state", "port", "interface", "vni", "vlan", "mtu", "active_mtu"}),
               fields(device, {"mac", "guid", "clients", "qps"}));
    for (const Json& gid : device.at("gids")) {
      fmt::print("    gid {} {}\n", gid.at("index").dump(), gid.at("address").get<std::string>());
    }
    for (const Json& route : device.at("routes")) {
      fmt::print("    route {} {}\n", route.at("to").get<std::string>(), fields(route, {"via"}));
    }
  }
}

}  // namespace

void add_device_commands(CommandLine& line) {
  line.add_query("device", "List the devices and their GIDs", show_devices);
}

}  // namespace urnic::cli
