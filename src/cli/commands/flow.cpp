// `urnic flow`. Rules go to the daemon as text, and the daemon parses them.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/input/capture_file.h"
#include "cli/input/rule_file.h"
#include "config/operator_rules.h"
#include "steering/language/language.h"

namespace urnic::cli {
namespace {

struct FlowOptions {
  std::string device;
  std::vector<std::string> rule;  ///< its words, quoted together or not
  uint32_t id = 0;
  std::string file;  ///< "-" is standard input
  bool egress = false;
  uint32_t max_misses = 100;
};

std::string owner_text(uint64_t owner) {
  if (owner == config::kOperator) return "operator";
  return owner == config::kUnknownOwner ? "pid:unknown" : fmt::format("pid:{}", owner);
}

void add_flow(const QueryOptions& query, const FlowOptions& options) {
  const Json added =
      ask_daemon(query.socket, {{"command", "flow.add"},
                                {"device", options.device},
                                {"rule", fmt::to_string(fmt::join(options.rule, " "))}});
  fmt::print("{}\n", (query.json ? added : added.at("id")).dump(2));
}

void list_flows(const QueryOptions& query, const FlowOptions& options) {
  const Json rules = ask_daemon(
      query.socket, {{"command", "flow.list"}, {"device", options.device}}, kWholeTableTimeout);
  if (query.json) return fmt::print("{}\n", rules.dump(2));

  // All but the rule is in a comment, so that `add` and `load` take these lines as they are.
  for (const Json& rule : rules) {
    fmt::print("{:<63} # id {} owner {} packets {} bytes {}\n", rule.at("rule").get<std::string>(),
               rule.at("id").dump(), owner_text(rule.at("owner")), rule.at("packets").dump(),
               rule.at("bytes").dump());
  }
}

void delete_flow(const QueryOptions& query, const FlowOptions& options) {
  const Json deleted = ask_daemon(
      query.socket, {{"command", "flow.delete"}, {"device", options.device}, {"id", options.id}});
  if (query.json) fmt::print("{}\n", deleted.dump(2));
}

void load_flows(const QueryOptions& query, const FlowOptions& options) {
  const std::vector<uint32_t> ids = RuleFile(options.file).load(query.socket, options.device);
  if (query.json) return fmt::print("{}\n", Json{{"ids", ids}}.dump(2));
  fmt::print("{}: loaded {} rule{}\n", options.device, ids.size(), ids.size() == 1 ? "" : "s");
}

// These keep a request and its reply well inside the daemon's limits.
constexpr size_t kBatchFrames = 256;
constexpr size_t kBatchBytes = size_t{4} << 20;
constexpr size_t kBatchMisses = 65536;

constexpr std::pair<std::string_view, std::string_view> kFates[] = {
    {"dropped", "dropped"},
    {"steered", "steered to a queue pair"},
    {"device", "goes on to the device (RoCE, ARP, NDP and ping)"},
    {"sent", "sent"},
};

/// Traces the capture's next frames, of which `done` came before. Empty at its end.
Json trace_batch(const QueryOptions& query, const FlowOptions& options, CaptureFile& capture,
                 size_t done) {
  const size_t limit =
      std::clamp<size_t>(kBatchMisses / (size_t{options.max_misses} + 1), 1, kBatchFrames);
  Json frames = Json::array();
  Json traces = Json::array();
  for (size_t bytes = 0; frames.size() < limit && bytes < kBatchBytes;) {
    const auto frame = capture.next();
    if (!frame) break;
    bytes += frame->captured.size();
    frames.push_back(fmt::format("{:02x}", fmt::join(frame->captured, "")));
    traces.push_back({{"frame", done + frames.size()},
                      {"length", frame->length},
                      {"captured", frame->captured.size()}});
  }
  // Even an empty capture is sent once, so that a wrong device or socket is reported.
  if (frames.empty() && done != 0) return traces;
  const Json results = ask_daemon(query.socket,
                                  {{"command", "flow.trace"},
                                   {"device", options.device},
                                   {"egress", options.egress},
                                   {"max_misses", options.max_misses},
                                   {"frames", frames}},
                                  kWholeTableTimeout);
  for (size_t i = 0; i < traces.size(); ++i) traces[i].update(results.at(i));
  return traces;
}

void print_steps(const Json& steps) {
  for (const Json& step : steps) {
    const bool hit = step.at("hit");
    fmt::print("    {} rule {}: {}\n", hit ? "hit " : "miss", step.at("id").dump(),
               step.at(hit ? "rule" : "reason").get<std::string>());
  }
}

void print_trace(const Json& trace) {
  const std::string fate = trace.at("fate");
  const auto* words = std::ranges::find(kFates, fate, [](const auto& row) { return row.first; });
  fmt::print("frame {}, {} bytes: {}\n", trace.at("frame").dump(), trace.at("length").dump(),
             words != std::end(kFates) ? words->second : std::string_view(fate));
  if (trace.at("captured") < trace.at("length")) {
    fmt::print("    only {} bytes were captured, so rules see a truncated frame\n",
               trace.at("captured").dump());
  }
  print_steps(trace.at("steps"));
  if (!trace.at("defaults").empty()) fmt::print("    if the device does not take it:\n");
  print_steps(trace.at("defaults"));
  if (const size_t omitted = trace.at("misses_omitted"); omitted != 0) {
    fmt::print("    {} more missed; raise --max-misses to see why\n", omitted);
  }
}

void trace_flows(const QueryOptions& query, const FlowOptions& options) {
  CaptureFile capture(options.file);
  size_t done = 0;
  // A capture may be larger than memory, so even the JSON array is printed as it comes.
  for (Json traces; !(traces = trace_batch(query, options, capture, done)).empty();) {
    for (const Json& trace : traces) {
      if (query.json) {
        fmt::print("{}\n{}", done == 0 ? '[' : ',', trace.dump());
      } else {
        print_trace(trace);
      }
      ++done;
    }
  }
  if (query.json) fmt::print("{}]\n", done == 0 ? '[' : '\n');
  capture.check_intact();
  if (done == 0 && !query.json) fmt::print("{} has no frames\n", options.file);
}

}  // namespace

void add_flow_commands(CommandLine& line) {
  auto& options = line.make_options<FlowOptions>();
  CLI::App& flow = line.add_object("flow", "Show, change and explain a device's flow rules");
  flow.footer("`urnic flow add --help` describes the rule language.");
  line.add_query_options(flow);
  const auto verb = [&](const char* name, const char* summary, auto action) -> CLI::App& {
    CLI::App& app =
        line.add_query(flow, name, summary,
                       [&options, action](const QueryOptions& query) { action(query, options); });
    app.add_option("DEVICE", options.device, "Such as urnic0")->required();
    return app;
  };

  verb("add", "Add a rule, and print its id", add_flow)
      .footer(steering::language_help())
      ->add_option("RULE", options.rule, "Such as 'vxlan.vni=42 actions=tag:7,qp:0x12'")
      ->required();
  verb("list", "List every rule in lookup order, with its id, owner and hits", list_flows);
  verb("del", "Delete one of the operator's rules", delete_flow)
      .add_option("ID", options.id, "As `add` and `list` print it")
      ->required();
  verb("load", "Replace all of the operator's rules, or on any error none", load_flows)
      .add_option("FILE", options.file, "One rule on each line; - is standard input")
      ->required();
  CLI::App& trace = verb(
      "trace", "Say which rules a capture's frames would hit, and why not the others", trace_flows);
  trace.add_option("FILE", options.file, "pcap or pcapng, of Ethernet; - is standard input")
      ->required();
  trace.add_flag("--egress", options.egress, "Take the frames as sent, not received");
  trace.add_option("--max-misses", options.max_misses, "How many misses to explain for each frame")
      ->capture_default_str();
}

}  // namespace urnic::cli
