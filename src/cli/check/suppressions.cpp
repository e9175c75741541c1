#include "cli/check/suppressions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "config/text_file.h"
#include "shipped_suppressions.h"
#include "steering/language/text_lines.h"

namespace urnic::cli {
namespace {

constexpr size_t kMaxSuppressionBytes = size_t{1} << 20;

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

/// A '#' within a word is part of it, as in a C++ name such as {lambda()#1}.
std::string_view without_comment(std::string_view line) {
  if (line.starts_with('#')) return {};
  return line.substr(0, std::min(line.find(" #"), line.find("\t#")));
}

Suppression parse_suppression(std::string_view text, const std::string& file, size_t line) {
  const auto refusal = [&](const std::string& cause) {
    return abi::Error(EINVAL, fmt::format("{}:{}: {}", file, line, cause));
  };
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) {
    throw refusal(fmt::format(
        "expected KIND:PATTERN, such as send-buffer-changed:my_function, not {:?}", text));
  }
  const std::string_view scope = without_blanks(text.substr(0, colon));
  const size_t slash = scope.find('/');
  const std::string_view kind = without_blanks(scope.substr(0, slash));
  const std::string_view pattern = without_blanks(text.substr(colon + 1));
  const auto* name = std::ranges::find(abi::kFindingNames, kind);
  if (name == abi::kFindingNames.end() && kind != "*") {
    throw refusal(fmt::format("there is no kind {:?}; write * or one of {}", kind,
                              fmt::join(abi::kFindingNames, ", ")));
  }
  if (pattern.empty()) {
    throw refusal(fmt::format(
        "the pattern is missing after '{}:'; name a function, a file or a module, or write *",
        kind));
  }
  Suppression rule{fmt::format("{}:{}", scope, pattern), {}, std::string(pattern), file, line};
  if (kind != "*") rule.kind = static_cast<abi::FindingKind>(name - abi::kFindingNames.begin());
  if (slash == std::string_view::npos) return rule;
  rule.qp_type = without_blanks(scope.substr(slash + 1));
  const auto types = std::views::values(kQpTypeNames);
  if (std::ranges::find(types, rule.qp_type) == types.end()) {
    throw refusal(fmt::format("there is no type of QP {:?}; write one of {}", rule.qp_type,
                              fmt::join(types, ", ")));
  }
  return rule;
}

bool matches_name(const std::string& pattern, std::string_view name) {
  // A name that was copied from a report may hold brackets or backslashes.
  return !name.empty() &&
         (pattern == name || ::fnmatch(pattern.c_str(), std::string(name).c_str(), 0) == 0);
}

bool matches_path(const std::string& pattern, std::string_view path) {
  return matches_name(pattern, path) || matches_name(pattern, base_name(path));
}

/// "ring::push" for "ring::push(void (*)(int)) const".
std::string_view without_parameters(std::string_view function) {
  int depth = 0;
  for (size_t end = function.rfind(')') + 1; end != 0; --end) {
    if (function[end - 1] == ')') ++depth;
    if (function[end - 1] == '(' && --depth == 0) return function.substr(0, end - 1);
  }
  return function;
}

bool matches_source(const std::string& pattern, const Frame& frame) {
  if (matches_name(pattern, frame.function) ||
      matches_name(pattern, without_parameters(frame.function))) {
    return true;
  }
  return !frame.file.empty() &&
         (matches_path(pattern, frame.file) ||
          matches_path(pattern, fmt::format("{}:{}", frame.file, frame.line)));
}

bool matches_module(const std::string& pattern, const Sighting& sighting) {
  for (const CallStack& stack : sighting.identifying_stacks()) {
    for (const ReturnAddress& call : stack.calls) {
      if (call.module && matches_path(pattern, call.module->path())) return true;
    }
  }
  return false;
}

}  // namespace

Suppressions::Suppressions(const CheckOptions& options) {
  for (const std::string& path : options.suppressions) {
    add_file(path, config::read_text_file(path, "suppressions file", kMaxSuppressionBytes));
  }
  if (!options.no_default_suppressions) add_file("urnic's check.supp", kShippedSuppressions);
}

void Suppressions::add_file(const std::string& name, std::string_view text) {
  steering::for_each_line(text, [&](std::string_view line, unsigned number) {
    const std::string_view rule = without_blanks(without_comment(line));
    if (!rule.empty()) rules_.push_back(parse_suppression(rule, name, number));
  });
}

const Suppression* Suppressions::match(const Sighting& sighting) const {
  std::vector<const Suppression*> candidates;
  for (const Suppression& rule : rules_) {
    if (rule.kind && rule.kind != sighting.details.kind) continue;
    if (!rule.qp_type.empty() && rule.qp_type != sighting.details.qp_type) continue;
    if (rule.pattern == "*" || matches_module(rule.pattern, sighting)) return &rule;
    candidates.push_back(&rule);
  }
  if (candidates.empty()) return nullptr;
  for (const CallStack& stack : sighting.identifying_stacks()) {
    for (const Frame& frame : stack.frames()) {
      for (const Suppression* rule : candidates) {
        if (matches_source(rule->pattern, frame)) return rule;
      }
    }
  }
  return nullptr;
}

}  // namespace urnic::cli
