// HTML and SVG in which text stays text: the only way to add a tag is in a literal pattern.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace urnic::cli {

class Markup {
 public:
  /// A format string that is part of the program.
  struct Pattern {
    consteval Pattern(const char* literal) : text(literal) {}
    const char* text;
  };

  Markup() = default;
  template <typename... Values>
  explicit Markup(Pattern pattern, const Values&... values) {
    add(pattern, values...);
  }

  /// Each value is a number, other Markup, or text, which is escaped.
  template <typename... Values>
  void add(Pattern pattern, const Values&... values) {
    text_ += fmt::format(fmt::runtime(pattern.text), printable(values)...);
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  static const std::string& printable(const Markup& markup) { return markup.text_; }
  static std::string printable(std::string_view text);
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  static Number printable(Number number) {
    return number;
  }

  std::string text_;
};

}  // namespace urnic::cli
