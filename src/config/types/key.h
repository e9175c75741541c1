// The definition of a configuration key and of its type, and the functions that work on a table of
// keys. The table itself is in keys/keys.cpp.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>

#include "config/syntax/toml_text.h"
#include "config/types/value.h"

namespace urnic::config {

/// How --set takes a value apart.
enum class Shape : uint8_t {
  kScalar,
  kList,       ///< commas separate the items, with or without brackets around them
  kRuleList,   ///< an item has commas of its own, so without brackets the value is one item
  kTable,      ///< its members are keys of their own
  kTableList,  ///< a list of such tables
};

/// A value in TOML's syntax, or nothing for a key that is not set.
using Shown = std::optional<std::string>;

/// The values that a key takes, tied to the variable in which it is stored.
struct Type {
  Shape shape = Shape::kScalar;
  std::string values;  ///< such as "an integer from 0 to 63"
  std::function<void(const Value&)> read;
  std::function<Shown()> show;

  /// Adds a step that follows the reading of a value.
  [[nodiscard]] Type then(const std::function<void(const Value&)>& step) const;
  /// While `applies` is false, the key is shown as not set.
  [[nodiscard]] Type shown_if(const std::function<bool()>& applies) const;
};

/// As a key's default, this says that its table must have it.
inline constexpr std::string_view kRequired = "required";

struct Key {
  std::string_view name;  ///< dotted, such as "device.congestion.line_rate"
  Type type;
  std::string_view meaning;  ///< in Markdown
  /// The default in words. If this is empty, the default is the variable's initial value.
  std::string_view fallback;

  /// The name of the table that has this key, which is empty at the top level.
  [[nodiscard]] std::string_view table() const;
  [[nodiscard]] std::string_view last_part() const;
  [[nodiscard]] bool has_members() const {
    return type.shape == Shape::kTable || type.shape == Shape::kTableList;
  }
};

using Keys = std::vector<Key>;

/// Null if there is none.
const Key* find_key(const Keys& keys, std::string_view name);

/// The key that was probably meant, if `typed` is misspelled or has a missing or wrong table.
const Key& nearest_key(const Keys& keys, std::string_view typed);

/// Fails unless `table` is a table, and each of its members is a key.
void check_members(const Keys& keys, const Value& table);

/// Checks and reads the members of `table` in the order of the `keys`, and those of the tables in
/// it, but for lists of tables.
void read_members(const Keys& keys, const Value& table);

// The common types. Each takes the variable, and must not outlive it.

Type table_type(Shape shape = Shape::kTable);
Type boolean(bool& variable);
Type number(double& variable, double min, double max);
Type coded(uint8_t& variable, std::span<const Coded> choices, std::string_view unit);
/// The variable is empty while the key is not set. A text is refused unless it `suits`.
Type text(std::string& variable, const std::string& values,
          const std::function<bool(const std::string&)>& suits = nullptr);
Type choice(std::string& variable, const std::vector<std::string>& choices);

/// For an enumeration or a bool, whose values are in the order of the `choices`.
template <typename Enum>
Type choice(Enum& variable, const std::vector<std::string>& choices) {
  return {.values = describe_choices(choices),
          .read = [&variable, choices](
                      const Value& value) { variable = static_cast<Enum>(value.choice(choices)); },
          .show = [&variable, choices] { return toml_string(choices.at(size_t(variable))); }};
}

inline Shown show_integer(std::optional<int64_t> number) {
  return number ? Shown(std::to_string(*number)) : std::nullopt;
}

/// The variable is an integer, or an optional one.
template <typename Integer>
Type integer(Integer& variable, int64_t min, int64_t max) {
  return {.values = describe_integers(min, max),
          .read = [&variable, min, max](const Value& value) { variable = value.integer(min, max); },
          .show = [&variable] { return show_integer(variable); }};
}

template <typename Item, typename ShowItem>
Shown show_list(const std::vector<Item>& items, const ShowItem& show_item) {
  if (items.empty()) return std::nullopt;
  std::vector<std::string> shown;
  shown.reserve(items.size());
  for (const Item& item : items) shown.push_back(show_item(item));
  return fmt::format("[{}]", fmt::join(shown, ", "));
}

/// `read_item` can look at the variable, which then has the earlier items.
template <typename Item, typename ReadItem, typename ShowItem>
Type list(std::vector<Item>& variable, size_t max_size, std::string_view items, ReadItem read_item,
          ShowItem show_item, Shape shape = Shape::kList) {
  const std::string values = fmt::format("a list of up to {} {}", max_size, items);
  const auto read = [&variable, max_size, values, read_item](const Value& value) {
    for (const Value& item : value.list(values, max_size)) variable.push_back(read_item(item));
  };
  return {shape, values, read, [&variable, show_item] { return show_list(variable, show_item); }};
}

}  // namespace urnic::config
