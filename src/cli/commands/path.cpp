// `urnic path`: the path record from a port to a neighbour.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "abi/error.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/fields.h"
#include "wire/address.h"

namespace urnic::cli {
namespace {

struct PathOptions {
  std::string port;         ///< a device's name or GUID
  std::string destination;  ///< a MAC or IP address
};

void show_path(const QueryOptions& query, const PathOptions& options) {
  const bool is_mac = wire::MacAddress::parse(options.destination).has_value();
  if (!is_mac && !wire::IpAddress::parse(options.destination)) {
    throw abi::Error(EINVAL,
                     fmt::format("the destination {:?} is not a MAC or an IP address; write "
                                 "one such as 02:00:00:00:00:01 or 192.0.2.1",
                                 options.destination));
  }
  const Json request{{"command", "path.get"},
                     {"port", options.port},
                     {is_mac ? "mac" : "address", options.destination}};
  const Json path = ask_daemon(query.socket, request, kNetworkTimeout);
  if (query.json) return fmt::print("{}\n", path.dump(2));
  fmt::print("{}\n    {}\n    {}\n", fields(path, {"source", "destination", "mac"}),
             fields(path, {"service_level", "flow_label", "hop_limit", "traffic_class"}),
             fields(path, {"mtu", "rate_gbps", "packet_lifetime", "pkey", "paths"}));
}

}  // namespace

void add_path_commands(CommandLine& line) {
  auto& options = line.make_options<PathOptions>();
  CLI::App& path =
      line.add_query("path", "Show the path record from a port to a neighbour",
                     [&options](const QueryOptions& query) { show_path(query, options); });
  path.add_option("PORT", options.port, "A device's name, or its GUID as `urnic device` prints it")
      ->required();
  path.add_option("DESTINATION", options.destination,
                  "An IP address or a MAC; 00:00:00:00:00:00 is the port itself")
      ->required();
}

}  // namespace urnic::cli
