// The operator's flow rules on their way from text to a table. Each remembers where it was
// written, so that whatever refuses it can say where to look. Everything here throws abi::Error.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "steering/flow_table.h"

namespace urnic::config {

/// Rule::owner of the operator's rules. A program's rules have its pid, or else kUnknownOwner.
inline constexpr uint64_t kOperator = 0;
inline constexpr uint64_t kUnknownOwner = UINT32_MAX;

/// Takes any line of `urnic flow list`, a program's rule included.
steering::Rule parse_operator_rule(std::string_view text);

std::string read_rule_file(const std::string& path);

class OperatorRules {
 public:
  /// Errors about this rule start with `place`.
  void add_rule(std::string_view text, std::string place);
  /// Errors about these rules start with "`file_name`:LINE".
  void add_file(std::string_view text, std::string_view file_name);

  [[nodiscard]] const std::vector<steering::Rule>& rules() const { return rules_; }

  /// Throws unless an empty table would take them all.
  void check() const;
  /// Makes them the table's only operator rules and returns their ids, or throws and changes
  /// nothing.
  std::vector<steering::RuleId> install(steering::FlowTable& table) const;

 private:
  struct Place {
    size_t source;  ///< an index into `sources_`
    unsigned line;  ///< zero unless the source is a file
  };

  [[nodiscard]] std::string place_of(size_t index) const;
  [[nodiscard]] size_t first_equal_to(const steering::Rule& rule) const;

  std::vector<steering::Rule> rules_;
  std::vector<Place> places_;
  std::vector<std::string> sources_;  ///< the names of files, and the places of single rules
};

}  // namespace urnic::config
