// The flow.* commands. Parsing, printing and tracing work on copies. None takes the control lock.
#include <fmt/format.h>

#include <charconv>
#include <climits>

#include "config/operator_rules.h"
#include "ctrl/json/commands.h"
#include "steering/language/language.h"
#include "steering/trace.h"

namespace urnic::ctrl {
namespace {

using steering::FlowTable;
using steering::ListedRule;
using steering::Path;
using steering::Rule;
using steering::RuleId;

constexpr uint32_t kDefaultMaxMisses = 100;
constexpr size_t kMaxTraceFrames = 1024;
/// Bounds a reply's memory, and leaves room for any one frame.
constexpr size_t kMaxTraceSteps = 2 * FlowTable::kMaxRules;

/// Runs `function(FlowTable&)` with the table of the device that the request names.
template <typename Function>
auto with_table(const Request& request, const Function& function) {
  dataplane::Device& device = request.adapter().device();
  const std::scoped_lock lock(device.flows_mutex());
  return function(device.flows());
}

/// A table's rules and their hits at one moment.
class Snapshot {
 public:
  explicit Snapshot(const Request& request) {
    with_table(request, [this](const FlowTable& table) {
      listed_ = table.list();
      rules_.resize(listed_.size());
      for (size_t i = 0; i < listed_.size(); ++i) {
        rules_[i] = *listed_[i].rule;
        listed_[i].rule = &rules_[i];
      }
    });
  }
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  /// In lookup order.
  [[nodiscard]] std::span<const ListedRule> listed() const { return listed_; }

 private:
  std::vector<Rule> rules_;
  std::vector<ListedRule> listed_;
};

void check_deletable(RuleId id, uint64_t owner) {
  if (owner == config::kOperator) return;
  const std::string program =
      owner == config::kUnknownOwner ? "a program" : fmt::format("the program with pid {}", owner);
  throw abi::Error(EPERM, fmt::format("rule {} belongs to {}; it goes when that program destroys "
                                      "the flow or exits",
                                      id, program));
}

std::vector<uint8_t> bytes_from_hex(std::string_view hex, size_t index) {
  std::vector<uint8_t> bytes(hex.size() / 2);
  bool valid = hex.size() % 2 == 0;
  for (size_t i = 0; valid && i < bytes.size(); ++i) {
    const char* digits = &hex[2 * i];
    valid = std::from_chars(digits, digits + 2, bytes[i], 16).ptr == digits + 2;
  }
  if (valid) return bytes;
  throw abi::Error(EINVAL, fmt::format("frames[{}]: expected pairs of hexadecimal digits", index));
}

Json describe_steps(const steering::Trace& trace) {
  Json steps = Json::array();
  for (const steering::TraceStep& step : trace.steps) {
    steps.push_back({{"id", step.id},
                     {"rule", to_string(*step.rule)},
                     {"hit", step.hit},
                     {"reason", or_null(!step.hit, step.reason)}});
  }
  return steps;
}

const char* fate_of(const steering::Trace& trace, Path path) {
  if (trace.dropped) return "dropped";
  if (trace.claimed) return "steered";
  return path == Path::kSent ? "sent" : "device";
}

Json trace_frame(const Snapshot& table, wire::Bytes frame, Path path, size_t max_misses) {
  const wire::Packet packet = wire::parse(frame);
  const steering::Trace search = trace(table.listed(), packet, path, max_misses);
  steering::Trace defaults;
  if (path == Path::kReceived && !search.claimed) {
    defaults = trace(table.listed(), packet, Path::kUnclaimed, max_misses);
  }
  return {{"fate", fate_of(search, path)},
          {"steps", describe_steps(search)},
          {"defaults", describe_steps(defaults)},
          {"misses_omitted", search.misses_omitted + defaults.misses_omitted}};
}

Json add_flow(const Request& request) {
  const Rule rule = config::parse_operator_rule(request.text("rule"));
  const RuleId id = with_table(request, [&](FlowTable& table) { return table.add(rule); });
  return {{"id", id}, {"rule", to_string(rule)}};
}

Json list_flows(const Request& request) {
  const Snapshot table(request);
  Json rules = Json::array();
  for (const ListedRule& listed : table.listed()) {
    rules.push_back({{"id", listed.id},
                     {"rule", to_string(*listed.rule)},
                     {"owner", listed.rule->owner},
                     {"packets", listed.hits.packets},
                     {"bytes", listed.hits.bytes}});
  }
  return rules;
}

Json delete_flow(const Request& request) {
  const RuleId id = request.number("id");
  try {
    with_table(request, [&](FlowTable& table) {
      check_deletable(id, table.rule(id).owner);
      table.remove(id);
    });
  } catch (const steering::RuleError& error) {
    throw abi::Error(error.code(), fmt::format("{0} on {1}; `urnic flow list {1}` shows the ids",
                                               error.what(), request.adapter().name()));
  }
  return {{"id", id}};
}

Json load_flows(const Request& request) {
  if (request.has("text") == request.has("rules")) {
    throw abi::Error(EINVAL, R"(the request needs either a string "text" or an array "rules")");
  }
  config::OperatorRules rules;
  if (request.has("text")) {
    const std::string name = request.has("name") ? request.text("name") : "text";
    abi::check_range("the length of \"name\"", name.size(), 0, PATH_MAX);
    rules.add_file(request.text("text"), name);
  } else {
    for (const std::string_view text : request.texts("rules")) {
      rules.add_rule(text, fmt::format("rules[{}]", rules.rules().size()));
    }
  }
  rules.check();
  return {{"ids", with_table(request, [&](FlowTable& table) { return rules.install(table); })}};
}

Json trace_flows(const Request& request) {
  const std::vector<std::string_view> frames = request.texts("frames");
  if (frames.size() > kMaxTraceFrames) {
    throw abi::Error(E2BIG, fmt::format("a request may trace {} frames, not {}; send several",
                                        kMaxTraceFrames, frames.size()));
  }
  const Path path = request.flag("egress") ? Path::kSent : Path::kReceived;
  const size_t max_misses =
      request.has("max_misses") ? request.number("max_misses") : kDefaultMaxMisses;

  const Snapshot table(request);
  Json traces = Json::array();
  size_t steps = 0;
  for (const std::string_view hex : frames) {
    traces.push_back(trace_frame(table, bytes_from_hex(hex, traces.size()), path, max_misses));
    steps += traces.back()["steps"].size() + traces.back()["defaults"].size();
    if (steps > kMaxTraceSteps) {
      throw abi::Error(E2BIG, fmt::format("the trace has over {} steps; ask for fewer frames or "
                                          "fewer misses at once",
                                          kMaxTraceSteps));
    }
  }
  return traces;
}

}  // namespace

std::span<const JsonCommand> flow_commands() {
  static constexpr JsonCommand kRows[] = {
      {"flow.add", add_flow, Caller::kOperator},       {"flow.list", list_flows, Caller::kOperator},
      {"flow.delete", delete_flow, Caller::kOperator}, {"flow.load", load_flows, Caller::kOperator},
      {"flow.trace", trace_flows, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
