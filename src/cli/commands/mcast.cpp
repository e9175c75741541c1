// `urnic mcast`: a device's multicast groups.
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <optional>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/fields.h"

namespace urnic::cli {
namespace {

struct MulticastOptions {
  std::string device;
  std::string group;
  std::optional<uint32_t> qp;
  bool send_only = false;
};

Json membership_request(const char* command, const MulticastOptions& options) {
  Json request{{"command", command}, {"device", options.device}, {"group", options.group}};
  if (options.qp) request["qp"] = *options.qp;
  if (options.send_only) request["send_only"] = true;
  return request;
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
      ask_daemon(query.socket, membership_request("mcast.join", options), kNetworkTimeout);
  fmt::print("{}\n", query.json ? group.dump(2)
                                : fields(group, {"group", "qkey", "mlid", "mtu", "service_level",
                                                 "hop_limit"}));
}

void leave_group(const QueryOptions& query, const MulticastOptions& options) {
  const Json left = ask_daemon(query.socket, membership_request("mcast.leave", options));
  if (query.json) fmt::print("{}\n", left.dump(2));
}

}  // namespace

void add_mcast_commands(CommandLine& line) {
  auto& options = line.make_options<MulticastOptions>();
  CLI::App& mcast = line.add_object("mcast", "Show, join and leave multicast groups");
  line.add_query_options(mcast);
  const auto verb = [&](const char* name, const char* summary, auto action) -> CLI::App& {
    CLI::App& app =
        line.add_query(mcast, name, summary,
                       [&options, action](const QueryOptions& query) { action(query, options); });
    app.add_option("DEVICE", options.device, "Such as urnic0")->required();
    return app;
  };

  verb("list", "List the groups, the operator's joins and an administrator's members", list_groups);
  CLI::App& join = verb("join", "Join a group until `leave`, and print its settings", join_group);
  CLI::App& leave = verb("leave", "Undo a `join`", leave_group);
  for (CLI::App* app : {&join, &leave}) {
    app->add_option("GROUP", options.group, "Such as 239.1.2.3 or ff0e::1")->required();
  }
  join.add_option("--qp", options.qp, "Attach this UD queue pair, and give it the group's Q_Key")
      ->type_name("N");
  join.add_flag("--send-only", options.send_only, "Join without receiving");
  leave.add_option("--qp", options.qp, "The queue pair that `join` was given")->type_name("N");
}

}  // namespace urnic::cli
