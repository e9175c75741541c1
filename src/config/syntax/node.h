// A configuration as it was written, before any key or value is checked. It comes from a file, from
// the command line, or from both.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace urnic::config {

/// Where something was written.
struct Origin {
  std::shared_ptr<const std::string> source;  ///< a file's name, or words such as "--set a=b"
  unsigned line = 0;                          ///< 0 unless the source is a file

  [[nodiscard]] bool is_file() const { return line != 0; }
  [[nodiscard]] std::string to_string() const {
    return is_file() ? *source + ":" + std::to_string(line) : *source;
  }
};

struct Node {
  enum class Kind : uint8_t { kScalar, kList, kTable, kBoolean, kDateOrTime };

  Kind kind = Kind::kScalar;
  Origin origin;
  std::string name;  ///< if this is a member of a table

  // Every way in which a scalar can be read. The command line has no types, so 1500 is all three.
  std::optional<std::string> text;
  std::optional<int64_t> integer;
  std::optional<double> number;
  std::optional<bool> boolean;

  std::vector<Node> children;
  /// An option such as --lcores gave this value, so --set must not replace it.
  bool is_from_option = false;

  [[nodiscard]] const Node* member(std::string_view key) const {
    const auto found = std::ranges::find(children, key, &Node::name);
    return found != children.end() ? &*found : nullptr;
  }
};

}  // namespace urnic::config
