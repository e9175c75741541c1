// The rules that keep known findings out of the reports. config/check.supp describes their format.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/check/check_options.h"
#include "cli/check/sighting.h"

namespace urnic::cli {

struct Suppression {
  std::string rule;                      ///< KIND:PATTERN
  std::optional<abi::FindingKind> kind;  ///< none for every kind
  std::string pattern;
  std::string file;
  size_t line;
  std::string qp_type;  ///< empty for any
};

class Suppressions {
 public:
  /// Reads the user's files, and then the shipped one. Throws abi::Error for a line that is wrong.
  explicit Suppressions(const CheckOptions& options);

  [[nodiscard]] const std::vector<Suppression>& rules() const { return rules_; }
  /// A rule that matches, or null. It reads symbols only if no rule matches by a module's name.
  [[nodiscard]] const Suppression* match(const Sighting& sighting) const;

 private:
  void add_file(const std::string& name, std::string_view text);

  std::vector<Suppression> rules_;
};

}  // namespace urnic::cli
