// `urnic flow add`, `list`, `del` and `load`
#include "cli/commands/flow.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "config/operator_rules.h"

namespace urnic::cli {
namespace {

std::string owner_text(uint64_t owner) {
  if (owner == config::kOperator) return "operator";
  return owner == config::kUnknownOwner ? "pid:unknown" : fmt::format("pid:{}", owner);
}

}  // namespace

RuleFile::RuleFile(const std::string& path)
    : name_(path == "-" ? "(standard input)" : path),
      text_(config::read_rule_file(path == "-" ? "/dev/stdin" : path)) {}

std::vector<uint32_t> RuleFile::load(const std::string& socket, const std::string& device) const {
  const Json request{
      {"command", "flow.load"}, {"device", device}, {"name", name_}, {"text", text_}};
  return ask_daemon(socket, request, kWholeTablePatience).at("ids");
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
      query.socket, {{"command", "flow.list"}, {"device", options.device}}, kWholeTablePatience);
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

}  // namespace urnic::cli
