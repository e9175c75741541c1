#include "cli/commands/resources.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/commands/top.h"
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

/// Puts the members of a key's "memory" beside its others.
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

void add_filters(CLI::App& app, std::string& device, std::optional<uint32_t>& qp,
                 const char* qp_help) {
  app.add_option("DEVICE", device, "Only this device's");
  app.add_option("--qp", qp, qp_help)->type_name("N")->check(CLI::Range(0, 0xffffff));
}

/// CLI::Range would let "nan" through.
std::string check_top_interval(const std::string& text) {
  const double seconds = std::strtod(text.c_str(), nullptr);
  return seconds >= 0.01 && seconds <= 3600 ? "" : "expected 0.01 to 3600 seconds, found " + text;
}

void add_top(const QueryMaker& make, const QueryOptions& query) {
  const auto options = std::make_shared<TopOptions>();
  CLI::App& top = make("top", "Watch the rates of devices and queue pairs, busiest first",
                       [&query, options] { show_top(query, *options); });
  add_filters(top, options->device, options->qp, "Only this queue pair");
  top.add_option("--interval", options->interval_seconds, "Seconds between updates (default: 1)")
      ->type_name("S")
      ->check(check_top_interval);
  top.add_option("--count", options->count, "Print this many snapshots, and exit")
      ->type_name("N")
      ->check(CLI::Range(1, INT32_MAX));
  top.add_option("--limit", options->limit, "The most queue pairs in a snapshot (default: 20)")
      ->type_name("N")
      ->check(CLI::Range(0, INT32_MAX));
  top.footer(
      "On a terminal it fills the screen until q or Ctrl-C. Otherwise, or with --count or --json,\n"
      "it prints one snapshot after another.");
}

}  // namespace

void add_inspection_commands(const QueryMaker& make, const QueryOptions& query) {
  for (const View& view : kViews) {
    const auto options = std::make_shared<ViewOptions>();
    CLI::App& app = make(view.name, view.summary,
                         [&query, &view, options] { show_view(query, view, *options); });
    add_filters(app, options->device, options->qp, view.qp_help);
    app.add_flag("--detail", options->detail, "Show all that --json has, one fact to a line");
  }
  add_top(make, query);
}

}  // namespace urnic::cli
