#include "config/syntax/shell_value.h"

#include <fmt/format.h>

#include <charconv>

#include "abi/error.h"
#include "config/syntax/toml_text.h"

namespace urnic::config {
namespace {

bool is_quote(char letter) { return letter == '"' || letter == '\''; }

/// Splits at the commas that are outside all quotes, brackets and braces. A trailing comma is
/// allowed.
std::vector<std::string_view> split_at_commas(std::string_view text, const Origin& origin) {
  std::vector<std::string_view> items;
  size_t start = 0;
  int depth = 0;
  for (size_t at = 0; at < text.size() && depth >= 0;) {
    const char letter = text[at];
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
    if (letter == ',' && depth == 0) {
      items.push_back(trimmed(text.substr(start, at - start)));
      start = at + 1;
    }
    at = is_quote(letter) ? end_of_toml_string(text, at) : at + 1;
    if (at == std::string_view::npos) fail_at(origin, "a quote is not closed");
  }
  if (depth != 0) fail_at(origin, "the brackets or braces are not in pairs");
  if (const auto last = trimmed(text.substr(start)); !last.empty()) items.push_back(last);
  return items;
}

std::optional<std::string_view> between(char opening, std::string_view text, char closing) {
  text = trimmed(text);
  if (!text.starts_with(opening) || !text.ends_with(closing)) return std::nullopt;
  return text.substr(1, text.size() - 2);
}

}  // namespace

void fail_at(const Origin& origin, std::string_view problem) {
  throw abi::Error(EINVAL, fmt::format("{}: {}", origin.to_string(), problem));
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

Node literal_scalar(std::string_view text, const Origin& origin) {
  Node node = parse_toml_scalar(text).value_or(Node{});
  node.origin = origin;
  node.text = text;
  if (text == "true" || text == "false") node.boolean = text == "true";
  // These are numbers too, though not TOML's: .5, 007, and integers of more than 64 bits.
  double number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  if (parsed.ec == std::errc() && parsed.ptr == text.data() + text.size()) node.number = number;
  return node;
}

Node shell_scalar(std::string_view text, const Origin& origin) {
  if (text.empty() || !is_quote(text.front())) return literal_scalar(text, origin);
  std::optional<Node> string = parse_toml_scalar(text);
  if (!string) fail_at(origin, "a value that starts with a quote must be one TOML string");
  string->origin = origin;
  return *string;
}

std::vector<std::string_view> split_list(std::string_view text, const Origin& origin) {
  return split_at_commas(between('[', text, ']').value_or(text), origin);
}

std::vector<std::pair<std::string_view, std::string_view>> split_table(std::string_view text,
                                                                       const Origin& origin) {
  const auto inside = between('{', text, '}');
  if (!inside) fail_at(origin, fmt::format("expected {{KEY=VALUE, ...}}, found {:?}", text));
  std::vector<std::pair<std::string_view, std::string_view>> members;
  for (const std::string_view member : split_at_commas(*inside, origin)) {
    const size_t equals = member.find('=');
    if (equals == std::string_view::npos) {
      fail_at(origin, fmt::format("expected KEY=VALUE, found {:?}; a value with commas needs "
                                  "brackets or quotes around it here",
                                  member));
    }
    const std::string_view name = trimmed(member.substr(0, equals));
    if (std::ranges::any_of(members, [&](const auto& earlier) { return earlier.first == name; })) {
      fail_at(origin, fmt::format("{:?} is given twice; remove one", name));
    }
    members.emplace_back(name, trimmed(member.substr(equals + 1)));
  }
  return members;
}

Node shell_item(std::string_view text, const Origin& origin) {
  if (!text.starts_with('{')) return shell_scalar(text, origin);
  Node table{.kind = Node::Kind::kTable, .origin = origin};
  for (const auto& [name, value] : split_table(text, origin)) {
    table.children.push_back(shell_scalar(value, origin));
    table.children.back().name = name;
  }
  return table;
}

}  // namespace urnic::config
