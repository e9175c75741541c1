#include "config/syntax/toml_text.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include "abi/error.h"

namespace urnic::config {
namespace {

// Both are far beyond what any key needs.
constexpr unsigned kMaxKeyParts = 16;
constexpr unsigned kMaxNodeDepth = 8;

/// toml++ recurses once for each part of a dotted key, and sets no limit of its own. Outside
/// strings and comments, only a key can have many dots in a row.
void check_key_lengths(std::string_view text, const std::string& file_name) {
  unsigned parts = 1;
  for (size_t at = 0; at < text.size();) {
    const char letter = text[at];
    if (letter == '"' || letter == '\'') {
      at = end_of_toml_string(text, at);
    } else if (letter == '#') {
      at = text.find('\n', at);
    } else {
      if (letter == '\n' || letter == '=' || letter == ',') parts = 1;
      if (letter == '.' && ++parts > kMaxKeyParts) {
        throw abi::Error(
            EINVAL,
            fmt::format("{}:{}: a key has more than {} dotted parts; expected one such as "
                        "dataplane.lcores",
                        file_name, std::ranges::count(text.substr(0, at), '\n') + 1, kMaxKeyParts));
      }
      ++at;
    }
  }
}

Node node_from(const toml::node& parsed, const Origin& origin, unsigned depth) {
  Node node{.origin = origin};
  const auto add_child = [&](const toml::node& child, unsigned line, std::string_view name) {
    if (depth == kMaxNodeDepth) return;
    node.children.push_back(node_from(child, {origin.source, line}, depth + 1));
    node.children.back().name = name;
  };
  if (const toml::table* table = parsed.as_table()) {
    node.kind = Node::Kind::kTable;
    for (const auto& [key, member] : *table) add_child(member, key.source().begin.line, key.str());
  } else if (const toml::array* array = parsed.as_array()) {
    node.kind = Node::Kind::kList;
    for (const toml::node& item : *array) add_child(item, item.source().begin.line, "");
  } else if (const auto* text = parsed.as_string()) {
    node.text = text->get();
  } else if (const auto* integer = parsed.as_integer()) {
    node.integer = integer->get();
    node.number = static_cast<double>(integer->get());
  } else if (const auto* number = parsed.as_floating_point()) {
    node.number = number->get();
  } else {
    node.kind = parsed.is_boolean() ? Node::Kind::kBoolean : Node::Kind::kDateOrTime;
    node.boolean = parsed.value_exact<bool>();
  }
  return node;
}

}  // namespace

Node parse_toml(std::string_view text, const std::string& file_name) {
  check_key_lengths(text, file_name);
  try {
    return node_from(toml::parse(text), {std::make_shared<std::string>(file_name), 1}, 0);
  } catch (const toml::parse_error& error) {
    throw abi::Error(EINVAL, fmt::format("{}:{}: not valid TOML: {}", file_name,
                                         error.source().begin.line, error.description()));
  }
}

std::optional<Node> parse_toml_scalar(std::string_view text) {
  // Neither form leaves room for a comment or a second key.
  const bool is_one_value =
      text.starts_with('"') || text.starts_with('\'')
          ? end_of_toml_string(text, 0) == text.size()
          : text.find_first_not_of("0123456789abcdefABCDEFox_.+-") == std::string_view::npos;
  if (!is_one_value) return std::nullopt;
  try {
    Node node = parse_toml(fmt::format("value = {}", text), "").children.at(0);
    if (node.kind == Node::Kind::kScalar) return node;
  } catch (const abi::Error&) {
    return std::nullopt;
  }
  return std::nullopt;
}

size_t end_of_toml_string(std::string_view text, size_t start) {
  const char quote = text[start];
  const std::string triple(3, quote);
  const bool is_multi_line = text.substr(start).starts_with(triple);
  for (size_t at = start + (is_multi_line ? 3 : 1); at < text.size(); ++at) {
    if (quote == '"' && text[at] == '\\') {
      ++at;
    } else if (!is_multi_line && text[at] == quote) {
      return at + 1;
    } else if (text.substr(at).starts_with(triple)) {
      // The string's own last two characters may be quotes too.
      return std::min({text.find_first_not_of(quote, at), at + 5, text.size()});
    }
  }
  return std::string_view::npos;
}

std::string on_one_line(std::string_view text) {
  std::string line;
  for (const unsigned char letter : text) {
    if (letter < ' ' || letter == 0x7f) {
      line += fmt::format("\\u{:04x}", letter);
    } else {
      line += static_cast<char>(letter);
    }
  }
  return line;
}

std::string toml_string(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter;
  }
  return fmt::format("\"{}\"", on_one_line(escaped));
}

}  // namespace urnic::config
