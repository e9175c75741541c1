// Rows of JSON as aligned text, so that a command's text can only show what its JSON has.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/client/control_client.h"

namespace urnic::cli {

struct Column {
  const char* heading;
  const char* key;
  const char* out_of = nullptr;  ///< another key, to show as "3/128"
};

/// A member as people read it, in printable ASCII. Identifiers are in hexadecimal, as the verbs
/// tools print them. Rates have an SI prefix, and null is "-".
std::string cell_text(std::string_view key, const Json& value);

class Table {
 public:
  explicit Table(std::span<const Column> columns);

  void add(const Json& row);
  /// The headings are line 0.
  [[nodiscard]] size_t lines() const { return cells_.size() / columns_.size(); }
  [[nodiscard]] std::string line(size_t index) const;

 private:
  void add_cell(std::string text);

  std::span<const Column> columns_;
  std::vector<size_t> widths_;
  std::vector<std::string> cells_;
};

}  // namespace urnic::cli
