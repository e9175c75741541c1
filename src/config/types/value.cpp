#include "config/types/value.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <filesystem>

#include "config/syntax/toml_text.h"
#include "config/types/spelling.h"

namespace urnic::config {
namespace {

std::string suggest(const auto& nearest) { return fmt::format("the nearest is {}", nearest); }

}  // namespace

std::string describe_integers(int64_t min, int64_t max) {
  return min == max ? fmt::format("{}", min) : fmt::format("an integer from {} to {}", min, max);
}

std::string describe_numbers(double min, double max) {
  return fmt::format("a number from {} to {}", min, max);
}

std::string describe_choices(std::span<const std::string> choices) {
  return fmt::format("one of \"{}\"", fmt::join(choices, "\", \""));
}

std::string describe_codes(std::span<const Coded> choices, std::string_view unit) {
  std::vector<double> quantities;
  for (const Coded& choice : choices) quantities.push_back(choice.first);
  return fmt::format("one of {} ({})", fmt::join(quantities, ", "), unit);
}

void Value::fail(std::string_view problem) const {
  // On the command line, the origin has the key in it.
  const std::string key = origin().is_file() ? on_one_line(key_) + ": " : "";
  throw abi::Error(EINVAL, fmt::format("{}: {}{}", origin().to_string(), key, problem));
}

void Value::expected(std::string_view what, std::string_view advice) const {
  fail(fmt::format("expected {}, found {}{}{}", what, describe(), advice.empty() ? "" : "; ",
                   advice));
}

const std::string& Value::text(std::string_view what) const {
  if (!node_->text) expected(origin().is_file() ? fmt::format("{} in quotes", what) : what);
  if (node_->text->empty() || node_->text->find('\0') != std::string::npos) expected(what);
  return *node_->text;
}

std::string Value::path() const {
  if (!origin().is_file()) return text("a path");
  return std::filesystem::path(*origin().source).parent_path() / text("a path");
}

int64_t Value::integer(int64_t min, int64_t max) const {
  if (node_->integer && *node_->integer >= min && *node_->integer <= max) return *node_->integer;
  expected(describe_integers(min, max),
           number_advice(static_cast<double>(min), static_cast<double>(max), true));
}

double Value::number(double min, double max) const {
  if (node_->number && *node_->number >= min && *node_->number <= max) return *node_->number;
  expected(describe_numbers(min, max), number_advice(min, max, false));
}

bool Value::boolean() const {
  if (node_->boolean) return *node_->boolean;
  const bool is_quoted = node_->text == "true" || node_->text == "false";
  expected(kTrueOrFalse, is_quoted ? "remove the quotes" : "");
}

size_t Value::choice(std::span<const std::string> choices) const {
  if (!node_->text) expected(describe_choices(choices));
  const auto found = std::ranges::find(choices, *node_->text);
  if (found != choices.end()) return found - choices.begin();
  expected(describe_choices(choices), suggest(toml_string(nearest_word(*node_->text, choices))));
}

uint8_t Value::code(std::span<const Coded> choices, std::string_view unit) const {
  if (!node_->number) expected(describe_codes(choices, unit), number_advice(0, 0, false));
  const double wanted = std::min(*node_->number, choices.back().first);
  const auto& [quantity, code] = *std::ranges::min_element(
      choices, {}, [&](const Coded& choice) { return std::abs(choice.first - wanted); });
  if (quantity != *node_->number) expected(describe_codes(choices, unit), suggest(quantity));
  return code;
}

std::vector<Value> Value::list(std::string_view what, size_t max_size) const {
  if (!is_list()) expected(what);
  if (node_->children.size() > max_size) {
    fail(fmt::format("expected at most {} entries, found {}", max_size, node_->children.size()));
  }
  std::vector<Value> items;
  items.reserve(node_->children.size());
  for (const Node& item : node_->children) items.emplace_back(item, key_);
  return items;
}

std::vector<Value> Value::members() const {
  if (node_->kind != Node::Kind::kTable) expected("a table");
  std::vector<Value> members;
  members.reserve(node_->children.size());
  for (const Node& child : node_->children) members.push_back(member(child));
  return members;
}

void Value::check_table(std::string_view what, const std::vector<std::string>& known) const {
  if (node_->kind != Node::Kind::kTable) expected(what);
  for (const Node& child : node_->children) {
    if (std::ranges::find(known, child.name) != known.end()) continue;
    member(child).fail(fmt::format("unknown key {}; {}", toml_string(child.name),
                                   suggest(nearest_word(child.name, known))));
  }
}

std::optional<Value> Value::operator[](std::string_view name) const {
  const Node* found = node_->member(name);
  if (found == nullptr) return std::nullopt;
  return member(*found);
}

Value Value::needed(std::string_view name) const {
  const std::optional<Value> found = (*this)[name];
  if (!found) fail(fmt::format("`{}` is missing", name));
  return *found;
}

Value Value::member(const Node& node) const {
  // With its quotes, a name that has a dot in it cannot pass for a dotted key.
  const bool is_bare = !node.name.empty() && node.name.find('.') == std::string::npos;
  const std::string name = is_bare ? node.name : toml_string(node.name);
  return {node, key_.empty() ? name : fmt::format("{}.{}", key_, name)};
}

std::string Value::describe() const {
  switch (node_->kind) {
    case Node::Kind::kList: return "a list";
    case Node::Kind::kTable: return "a table";
    case Node::Kind::kBoolean: return "a boolean";
    case Node::Kind::kDateOrTime: return "a date or time";
    case Node::Kind::kScalar: break;
  }
  if (node_->text) return node_->number ? *node_->text : fmt::format("{:?}", *node_->text);
  if (node_->integer) return fmt::format("{}", *node_->integer);
  // A whole number keeps its ".0", which shows why it is no integer.
  const std::string number = fmt::format("{}", node_->number.value_or(0));
  return number.find_first_not_of("-0123456789") == std::string::npos ? number + ".0" : number;
}

std::string Value::number_advice(double min, double max, bool must_be_whole) const {
  if (!node_->number) {
    const auto unquoted = parse_toml_scalar(node_->text.value_or(""));
    return unquoted && unquoted->number ? "remove the quotes" : "";
  }
  if (std::isnan(*node_->number) || min == max) return "";
  const double nearest = std::clamp(*node_->number, min, max);
  return must_be_whole ? suggest(std::llround(nearest)) : suggest(nearest);
}

}  // namespace urnic::config
