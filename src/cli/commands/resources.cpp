// `urnic qp`, `cq`, `mr` and `connection`: the resources that programs have made. The four differ
// only in their columns.
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <optional>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/table.h"

namespace urnic::cli {
namespace {

// clang-format off
constexpr Column kQpColumns[] = {
    {"DEVICE", "device"}, {"QP", "qp"}, {"PID", "pid"}, {"PROGRAM", "program"}, {"TYPE", "type"},
    {"STATE", "state"}, {"PEER", "peer"}, {"PEER_QP", "peer_qp"}, {"SEND_PSN", "send_psn"},
    {"RECV_PSN", "receive_psn"}, {"SENDS", "sends", "send_depth"},
    {"RECVS", "receives", "receive_depth"}, {"RESENT", "retransmissions"},
    {"LAST_ERROR", "last_error"}};
constexpr Column kCqColumns[] = {
    {"DEVICE", "device"}, {"CQ", "cq"}, {"PID", "pid"}, {"PROGRAM", "program"},
    {"COMPLETIONS", "completions", "depth"}, {"CHANNEL", "channel"}, {"ARMED", "armed"},
    {"OVERRUN", "overrun"}};
constexpr Column kKeyColumns[] = {
    {"DEVICE", "device"}, {"KEY", "key"}, {"PID", "pid"}, {"PROGRAM", "program"}, {"KIND", "kind"},
    {"ADDRESS", "address"}, {"LENGTH", "length"}, {"IOVA", "iova"}, {"REGION", "region"},
    {"ACCESS", "access"}, {"SHARED", "shared_bytes"}, {"COPIED", "copied_bytes"},
    {"LOST", "lost_bytes"}, {"COPIED_BECAUSE", "copied_because"}};
constexpr Column kConnectionColumns[] = {
    {"DEVICE", "device"}, {"PID", "pid"}, {"PROGRAM", "program"}, {"TYPE", "type"},
    {"STATE", "state"}, {"ADDRESS", "address"}, {"PORT", "port"}, {"QP", "qp"}, {"PEER", "peer"},
    {"PEER_PORT", "peer_port"}, {"PEER_QP", "peer_qp"}};
// clang-format on

struct View {
  const char* name;
  const char* summary;
  const char* qp_help;
  std::span<const Column> columns;
};

constexpr View kViews[] = {
    {"qp", "List the queue pairs, with their state, peer and last error", "Only this queue pair",
     kQpColumns},
    {"cq", "List the completion queues", "Only those of this queue pair", kCqColumns},
    {"mr", "List the memory regions and windows", "Only those in this queue pair's domain",
     kKeyColumns},
    {"connection", "List rdma_cm's listeners and connections", "Only that of this queue pair",
     kConnectionColumns},
};

struct ViewOptions {
  std::string device;
  std::optional<uint32_t> qp;
  bool detail = false;
};

/// Puts the members of a row's "memory" object beside the row's other members.
Json flattened(Json row) {
  if (row.contains("memory")) {
    const Json memory = row.at("memory");
    row.erase("memory");
    row.update(memory);
  }
  return row;
}

void show_view(const QueryOptions& query, const View& view, const ViewOptions& options) {
  Json request = request_for(std::string(view.name) + ".list", options.device);
  if (options.qp) request["qp"] = *options.qp;

  size_t rows = 0;
  if (query.json) {
    for_each_item(query.socket, request, [&](const Json& row) {
      fmt::print("{}\n  {}", rows++ == 0 ? '[' : ',', row.dump());
    });
    fmt::print("{}]\n", rows == 0 ? '[' : '\n');
  } else if (options.detail) {
    for_each_item(query.socket, request, [&](const Json& row) {
      if (rows++ != 0) fmt::print("\n");
      const Json members = flattened(row);
      for (const auto& member : members.items()) {
        fmt::print("{:<19} {}\n", member.key(), cell_text(member.key(), member.value()));
      }
    });
  } else {
    Table table(view.columns);
    for_each_item(query.socket, request, [&](const Json& row) { table.add(flattened(row)); });
    for (size_t line = 0; line < table.lines(); ++line) fmt::print("{}\n", table.line(line));
  }
}

}  // namespace

void add_resource_commands(CommandLine& line) {
  for (const View& view : kViews) {
    auto& options = line.make_options<ViewOptions>();
    CLI::App& app = line.add_query(
        view.name, view.summary,
        [&view, &options](const QueryOptions& query) { show_view(query, view, options); });
    add_device_and_qp_filters(app, options.device, options.qp, view.qp_help);
    app.add_flag("--detail", options.detail, "Show all that --json has, one fact to a line");
  }
}

}  // namespace urnic::cli
