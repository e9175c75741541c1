#include "config/types/key.h"

#include "config/types/spelling.h"

namespace urnic::config {
namespace {

std::string_view last_part_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

[[noreturn]] void fail_as_unknown(const Keys& keys, const Value& table, const Value& member) {
  const Key& nearest = nearest_key(keys, member.key());
  std::string place;
  if (nearest.table() != table.key() && !nearest.has_members()) {
    const Key* holder = find_key(keys, nearest.table());
    if (holder == nullptr) {
      place = ", which goes above the first table";
    } else if (holder->type.shape == Shape::kTableList) {
      place = fmt::format(", which goes under [[{}]]", holder->name);
    } else {
      place = fmt::format(", which goes under [{}]", holder->name);
    }
  }
  member.fail(fmt::format("unknown key; the nearest is {}{}", nearest.name, place));
}

}  // namespace

Type Type::then(const std::function<void(const Value&)>& step) const {
  Type longer = *this;
  longer.read = [first = read, step](const Value& value) {
    first(value);
    step(value);
  };
  return longer;
}

Type Type::shown_if(const std::function<bool()>& applies) const {
  Type guarded = *this;
  guarded.show = [always = show, applies] { return applies() ? always() : std::nullopt; };
  return guarded;
}

std::string_view Key::table() const {
  const size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? "" : name.substr(0, dot);
}

std::string_view Key::last_part() const { return last_part_of(name); }

const Key* find_key(const Keys& keys, std::string_view name) {
  const auto found = std::ranges::find(keys, name, &Key::name);
  return found != keys.end() ? &*found : nullptr;
}

const Key& nearest_key(const Keys& keys, std::string_view typed) {
  return *std::ranges::min_element(keys, {}, [&](const Key& key) {
    const size_t whole = edit_distance(typed, key.name);
    // Such as device.routes.via, which is a part of a value.
    const bool is_inside = !key.has_members() && typed.starts_with(fmt::format("{}.", key.name));
    const size_t last = is_inside ? 0 : word_distance(last_part_of(typed), key.last_part());
    return std::pair(std::min(whole, last), is_inside ? 0 : whole);
  });
}

void check_members(const Keys& keys, const Value& table) {
  for (const Value& member : table.members()) {
    if (find_key(keys, member.key()) == nullptr) fail_as_unknown(keys, table, member);
  }
}

void read_members(const Keys& keys, const Value& table) {
  check_members(keys, table);
  for (const Key& key : keys) {
    if (key.table() != table.key()) continue;
    const std::optional<Value> value =
        key.fallback == kRequired ? table.needed(key.last_part()) : table[key.last_part()];
    if (!value) continue;
    if (key.type.shape == Shape::kTable) read_members(keys, *value);
    key.type.read(*value);
  }
}

Type table_type(Shape shape) {
  return {.shape = shape, .read = [](const Value&) {}, .show = [] { return std::nullopt; }};
}

Type boolean(bool& variable) {
  return {.values = std::string(kTrueOrFalse),
          .read = [&variable](const Value& value) { variable = value.boolean(); },
          .show = [&variable] { return fmt::format("{}", variable); }};
}

Type number(double& variable, double min, double max) {
  return {.values = describe_numbers(min, max),
          .read = [&variable, min, max](const Value& value) { variable = value.number(min, max); },
          .show = [&variable] { return fmt::format("{}", variable); }};
}

Type coded(uint8_t& variable, std::span<const Coded> choices, std::string_view unit) {
  const auto read = [&variable, choices, unit](const Value& value) {
    variable = value.code(choices, unit);
  };
  const auto show = [&variable, choices] {
    return fmt::format("{}", std::ranges::find(choices, variable, &Coded::second)->first);
  };
  return {.values = describe_codes(choices, unit), .read = read, .show = show};
}

Type text(std::string& variable, const std::string& values,
          const std::function<bool(const std::string&)>& suits) {
  const auto read = [&variable, values, suits](const Value& value) {
    variable = value.text(values);
    if (suits && !suits(variable)) value.expected(values);
  };
  const auto show = [&variable] {
    return variable.empty() ? std::nullopt : Shown(toml_string(variable));
  };
  return {.values = values, .read = read, .show = show};
}

Type choice(std::string& variable, const std::vector<std::string>& choices) {
  const auto read = [&variable, choices](const Value& value) {
    variable = choices[value.choice(choices)];
  };
  const auto show = [&variable] { return toml_string(variable); };
  return {.values = describe_choices(choices), .read = read, .show = show};
}

}  // namespace urnic::config
