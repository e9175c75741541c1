// `urnic flow trace`
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/flow.h"
#include "cli/input/capture_file.h"

namespace urnic::cli {
namespace {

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
                                  kWholeTablePatience);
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

}  // namespace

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

}  // namespace urnic::cli
