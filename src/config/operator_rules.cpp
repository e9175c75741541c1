#include "config/operator_rules.h"

#include <fmt/format.h>

#include "abi/error.h"
#include "config/text_file.h"
#include "steering/language/language.h"

namespace urnic::config {
namespace {

using steering::Rule;

/// With JSON's escapes, a file of this size still fits in one request.
constexpr size_t kMaxRuleFileBytes = size_t{48} << 20;

/// A counters handle means something only to the program that made it.
Rule adopted(Rule rule) {
  rule.owner = kOperator;
  rule.counters = 0;
  return rule;
}

}  // namespace

Rule parse_operator_rule(std::string_view text) {
  // A comment would hide the lines after it, and with them all but the first of several rules.
  const size_t comment_end = text.find_first_of("\r\n", text.find('#'));
  if (text.find_first_not_of(" \t\r\n", comment_end) != std::string_view::npos) {
    throw abi::Error(EINVAL,
                     "expected one rule, but more lines follow its comment; "
                     "load several rules from a file");
  }
  try {
    return adopted(steering::parse_rule(text));
  } catch (const steering::RuleError& error) {
    throw abi::Error(error.code(), error.what());
  }
}

std::string read_rule_file(const std::string& path) {
  return read_text_file(path, "rule file", kMaxRuleFileBytes);
}

void OperatorRules::add_rule(std::string_view text, std::string place) {
  try {
    steering::check_rule_count(rules_.size() + 1);
    rules_.push_back(parse_operator_rule(text));
  } catch (const steering::RuleError& error) {
    throw abi::Error(error.code(), fmt::format("{}: {}", place, error.what()));
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(), fmt::format("{}: {}", place, error.what()));
  }
  places_.push_back({sources_.size(), 0});
  sources_.push_back(std::move(place));
}

void OperatorRules::add_file(std::string_view text, std::string_view file_name) {
  try {
    const steering::RuleFile file = steering::parse_rule_file(text, file_name, rules_.size());
    for (const Rule& rule : file.rules) rules_.push_back(adopted(rule));
    for (const unsigned line : file.lines) places_.push_back({sources_.size(), line});
    sources_.emplace_back(file_name);
  } catch (const steering::RuleError& error) {
    throw abi::Error(error.code(), error.what());
  }
}

void OperatorRules::check() const {
  try {
    steering::FlowTable().replace(kOperator, rules_);
  } catch (const steering::RefusedRule& error) {
    // The table names the other rule by an id that nobody will ever see.
    const std::string cause =
        error.code() != EEXIST
            ? error.what()
            : fmt::format(
                  "the rule at {} has the same match and priority, but differs in tag, "
                  "drop or roce; remove one or use another priority",
                  place_of(first_equal_to(rules_[error.index()])));
    throw abi::Error(error.code(), fmt::format("{}: {}", place_of(error.index()), cause));
  }
}

std::vector<steering::RuleId> OperatorRules::install(steering::FlowTable& table) const {
  try {
    return table.replace(kOperator, rules_);
  } catch (const steering::RefusedRule& error) {
    throw abi::Error(error.code(), fmt::format("{}: {}", place_of(error.index()), error.what()));
  }
}

std::string OperatorRules::place_of(size_t index) const {
  const auto [source, line] = places_.at(index);
  return line == 0 ? sources_[source] : fmt::format("{}:{}", sources_[source], line);
}

size_t OperatorRules::first_equal_to(const Rule& rule) const {
  const auto found = std::ranges::find_if(rules_, [&](const Rule& other) {
    return chain_of(other) == chain_of(rule) && stage_of(other) == stage_of(rule) &&
           other.match == rule.match;
  });
  return found - rules_.begin();
}

}  // namespace urnic::config
