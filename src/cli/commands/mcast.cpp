#include "cli/commands/mcast.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "abi/error.h"
#include "cli/client/control_client.h"
#include "cli/output/fields.h"
#include "wire/address.h"

namespace urnic::cli {
namespace {

/// For requests that wait on another machine, so that the daemon's own timeout comes first.
constexpr std::chrono::seconds kNetworkPatience{60};

Json membership_request(const char* command, const MulticastOptions& options) {
  Json request{{"command", command}, {"device", options.device}, {"group", options.group}};
  if (options.qp) request["qp"] = *options.qp;
  if (options.send_only) request["send_only"] = true;
  return request;
}

}  // namespace

void show_neighbours(const QueryOptions& query, const std::string& device) {
  const Json table = ask_daemon(query.socket, request_for("neighbour.list", device));
  if (query.json) return fmt::print("{}\n", table.dump(2));
  for (const Json& entry : table) {
    if (device.empty()) fmt::print("{}: ", entry.at("device").get<std::string>());
    fmt::print("{} {}\n", entry.at("address").get<std::string>(),
               fields(entry, {"mac", "expires_in_ms"}));
  }
}

void list_groups(const QueryOptions& query, const MulticastOptions& options) {
  const Json state =
      ask_daemon(query.socket, {{"command", "mcast.list"}, {"device", options.device}});
  if (query.json) return fmt::print("{}\n", state.dump(2));

  for (const Json& group : state.at("groups")) {
    fmt::print("{}", fields(group, {"group", "subscribers"}));
    for (const Json& qp : group.at("qps")) fmt::print(" qp {}", field_text("qp", qp));
    fmt::print("\n");
  }
  for (const Json& join : state.at("joins")) {
    fmt::print("join {} {}{}\n", join.at("group").get<std::string>(), fields(join, {"qp", "qkey"}),
               join.at("send_only").get<bool>() ? " send_only" : "");
  }
  for (const Json& member : state.at("administrator")) {
    fmt::print("member {} {}\n", member.at("group").get<std::string>(),
               fields(member, {"port", "join_state", "qkey", "mlid"}));
  }
}

void join_group(const QueryOptions& query, const MulticastOptions& options) {
  const Json group =
      ask_daemon(query.socket, membership_request("mcast.join", options), kNetworkPatience);
  fmt::print("{}\n", query.json ? group.dump(2)
                                : fields(group, {"group", "qkey", "mlid", "mtu", "service_level",
                                                 "hop_limit"}));
}

void leave_group(const QueryOptions& query, const MulticastOptions& options) {
  const Json left = ask_daemon(query.socket, membership_request("mcast.leave", options));
  if (query.json) fmt::print("{}\n", left.dump(2));
}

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
  const Json path = ask_daemon(query.socket, request, kNetworkPatience);
  if (query.json) return fmt::print("{}\n", path.dump(2));
  fmt::print("{}\n    {}\n    {}\n", fields(path, {"source", "destination", "mac"}),
             fields(path, {"service_level", "flow_label", "hop_limit", "traffic_class"}),
             fields(path, {"mtu", "rate_gbps", "packet_lifetime", "pkey", "paths"}));
}

}  // namespace urnic::cli
