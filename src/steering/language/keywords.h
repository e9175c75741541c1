// The settings and actions of the rule language. Each is one row, from which it is parsed, printed
// and described.
#pragma once

#include <span>

#include "steering/rule.h"

namespace urnic::steering {

/// Throws "`subject`: expected ..., not `found`".
[[noreturn]] void refuse(std::string_view subject, std::string_view expected,
                         std::string_view found);

/// NAME, or NAME, a separator and an argument.
struct Term {
  Term(std::string_view text, char separator) : name(text.substr(0, text.find(separator))) {
    if (name.size() < text.size()) argument = text.substr(name.size() + 1);
  }

  [[nodiscard]] uint32_t number(uint32_t limit, uint32_t lowest = 0) const;
  /// N, or FIRST-LAST.
  [[nodiscard]] Range range(uint32_t lowest, uint32_t limit) const;
  /// Reads a flag: a term that takes no value, and is true if it is present.
  [[nodiscard]] bool present() const;

  std::string_view name;
  std::optional<std::string_view> argument;
};

/// A setting or an action.
struct Keyword {
  std::string_view name;
  std::string_view usage;
  std::string_view help;
  void (*parse)(Rule&, const Term&);
  /// What follows the name, or nothing if the rule does not have this keyword.
  std::optional<std::string> (*print)(const Rule&);
};

std::span<const Keyword> all_settings();
std::span<const Keyword> all_actions();

}  // namespace urnic::steering
