// A value of the configuration. Asking for it as a type checks it. An error says where the value
// was written, what was expected, and what the nearest right value is.
#pragma once

#include <span>

#include "abi/error.h"
#include "config/syntax/node.h"

namespace urnic::config {

/// A quantity as people write it, and its code on the wire.
using Coded = std::pair<double, uint8_t>;

// Describe a set of values, for errors and for the reference.
inline constexpr std::string_view kTrueOrFalse = "true or false";
std::string describe_integers(int64_t min, int64_t max);
std::string describe_numbers(double min, double max);
std::string describe_choices(std::span<const std::string> choices);
std::string describe_codes(std::span<const Coded> choices, std::string_view unit);

/// One node, with the dotted key by which errors call it.
class Value {
 public:
  Value(const Node& node, std::string key) : node_(&node), key_(std::move(key)) {}

  [[noreturn]] void fail(std::string_view problem) const;
  [[noreturn]] void expected(std::string_view what, std::string_view advice = "") const;

  /// Runs `action`, and reports its failure as this value's.
  template <typename Action>
  auto blame(const Action& action) const {
    try {
      return action();
    } catch (const abi::Error& error) {
      fail(error.what());
    }
  }

  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] const Origin& origin() const { return node_->origin; }
  [[nodiscard]] bool is_integer() const { return node_->integer.has_value(); }
  [[nodiscard]] bool is_text() const { return node_->text.has_value(); }
  [[nodiscard]] bool is_boolean() const { return node_->boolean.has_value(); }
  [[nodiscard]] bool is_table() const { return node_->kind == Node::Kind::kTable; }
  [[nodiscard]] bool is_list() const { return node_->kind == Node::Kind::kList; }

  /// Never empty.
  [[nodiscard]] const std::string& text(std::string_view what) const;
  /// In a file, a relative path starts at the file's folder.
  [[nodiscard]] std::string path() const;
  [[nodiscard]] int64_t integer(int64_t min, int64_t max) const;
  [[nodiscard]] double number(double min, double max) const;
  [[nodiscard]] bool boolean() const;
  /// The position of this string in `choices`.
  [[nodiscard]] size_t choice(std::span<const std::string> choices) const;
  /// The code of this number, which is a quantity of `unit`.
  [[nodiscard]] uint8_t code(std::span<const Coded> choices, std::string_view unit) const;
  [[nodiscard]] std::vector<Value> list(std::string_view what, size_t max_size) const;

  /// Fails unless this is a table.
  [[nodiscard]] std::vector<Value> members() const;
  /// Fails unless this is a table with no members but `known`.
  void check_table(std::string_view what, const std::vector<std::string>& known) const;
  std::optional<Value> operator[](std::string_view name) const;
  /// A member that this table must have.
  [[nodiscard]] Value needed(std::string_view name) const;

 private:
  [[nodiscard]] Value member(const Node& node) const;
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::string number_advice(double min, double max, bool must_be_whole) const;

  const Node* node_;
  std::string key_;
};

}  // namespace urnic::config
