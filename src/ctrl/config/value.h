// A value of the configuration file. Asking for it as a type checks it, and an error names the
// file, the line and the key, and what was expected.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <span>
#include <sstream>

#include "abi/error.h"

namespace urnic::ctrl {

/// A quantity as people write it, and its code on the wire.
using Coded = std::pair<double, uint8_t>;

inline std::string place_of(const toml::source_region& source) {
  return fmt::format("{}:{}", source.path ? *source.path : "", source.begin.line);
}

[[noreturn]] inline void fail_at(const toml::source_region& source, std::string_view problem) {
  throw abi::Error(EINVAL, fmt::format("{}: {}", place_of(source), problem));
}

/// One value in the file, with the dotted key by which errors call it.
class Value {
 public:
  Value(const toml::node& node, std::string key) : node_(&node), key_(std::move(key)) {}

  [[noreturn]] void fail(std::string_view problem) const {
    fail_at(node_->source(), fmt::format("{}: {}", key_, problem));
  }
  [[noreturn]] void expected(std::string_view what) const {
    fail(fmt::format("expected {}, found {}", what, describe()));
  }

  /// "FILE:LINE"
  [[nodiscard]] std::string place() const { return place_of(node_->source()); }

  /// Runs `action`, and reports its failure as this value's.
  template <typename Action>
  auto blame(const Action& action) const {
    try {
      return action();
    } catch (const abi::Error& error) {
      fail(error.what());
    }
  }

  [[nodiscard]] const std::string& text(std::string_view what) const {
    const auto* text = node_->as_string();
    if (text == nullptr) expected(fmt::format("{} in quotes", what));
    if (text->get().empty() || text->get().find('\0') != std::string::npos) expected(what);
    return text->get();
  }

  [[nodiscard]] int64_t integer(int64_t min, int64_t max) const {
    const auto* number = node_->as_integer();
    if (number != nullptr && number->get() >= min && number->get() <= max) return number->get();
    expected(min == max ? fmt::format("{}", min)
                        : fmt::format("an integer from {} to {}", min, max));
  }

  [[nodiscard]] double number(double min, double max) const {
    const std::optional<double> number = node_->value<double>();
    if (number >= min && number <= max) return *number;
    expected(fmt::format("a number from {} to {}", min, max));
  }

  [[nodiscard]] bool is_text() const { return node_->is_string(); }
  [[nodiscard]] bool is_list() const { return node_->is_array(); }

  /// The position of this string in `choices`.
  [[nodiscard]] size_t choice(std::span<const std::string_view> choices) const {
    const auto found = std::ranges::find(choices, node_->value_or(std::string_view()));
    if (found == choices.end())
      expected(fmt::format("one of \"{}\"", fmt::join(choices, "\", \"")));
    return found - choices.begin();
  }

  /// The code of this number, which is a quantity of `unit`.
  [[nodiscard]] uint8_t code(std::span<const Coded> choices, std::string_view unit) const {
    std::vector<double> quantities;
    for (const auto& [quantity, code] : choices) {
      if (node_->value<double>() == quantity) return code;
      quantities.push_back(quantity);
    }
    expected(fmt::format("one of {} ({})", fmt::join(quantities, ", "), unit));
  }

  [[nodiscard]] std::vector<Value> list(std::string_view what, size_t max_size) const {
    const toml::array* array = node_->as_array();
    if (array == nullptr) expected(what);
    if (array->size() > max_size) {
      fail(fmt::format("expected at most {} entries, found {}", max_size, array->size()));
    }
    std::vector<Value> items;
    for (const toml::node& item : *array) items.emplace_back(item, key_);
    return items;
  }

  /// Fails unless this is a table with no keys but `known`.
  void check_table(std::initializer_list<std::string_view> known) const {
    if (!node_->is_table()) expected("a table");
    for (const auto& [key, value] : *node_->as_table()) {
      if (std::ranges::find(known, key.str()) != known.end()) continue;
      fail_at(key.source(), fmt::format("{}: unknown key; expected one of {}", path_to(key.str()),
                                        fmt::join(known, ", ")));
    }
  }

  /// A member that this table must have.
  [[nodiscard]] Value needed(std::string_view key) const {
    const std::optional<Value> member = (*this)[key];
    if (!member) fail(fmt::format("`{}` is missing", key));
    return *member;
  }

  /// A member of this table, which check_table has accepted.
  std::optional<Value> operator[](std::string_view key) const {
    const toml::node* member = node_->as_table()->get(key);
    if (member == nullptr) return std::nullopt;
    return Value(*member, path_to(key));
  }

 private:
  [[nodiscard]] std::string path_to(std::string_view member) const {
    return key_.empty() ? std::string(member) : fmt::format("{}.{}", key_, member);
  }

  [[nodiscard]] std::string describe() const {
    if (const auto* text = node_->as_string()) return fmt::format("{:?}", text->get());
    if (const auto* number = node_->as_integer()) return fmt::format("{}", number->get());
    if (const auto* number = node_->as_floating_point()) return fmt::format("{:#}", number->get());
    std::ostringstream type;
    type << node_->type();
    return fmt::format("a value of type {}", type.str());
  }

  const toml::node* node_;
  std::string key_;
};

}  // namespace urnic::ctrl
