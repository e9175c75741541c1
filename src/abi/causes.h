// Tells explanations apart by their cause, so that each is shown once. Nothing here is thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace urnic::abi {

/// The line without what differs between two failures of one cause: the QP's device, and every
/// number and address. A number that names something, such as an opcode or a flag, stays.
std::string cause_of(std::string_view line);

/// Counts the lines of each cause.
class CauseTally {
 public:
  /// A line of any further cause is always new.
  static constexpr size_t kMaxCauses = 1024;

  explicit CauseTally(uint64_t lines_per_cause = 1) : lines_per_cause_(lines_per_cause) {}

  /// Returns whether the line is among the first `lines_per_cause` of its cause.
  bool add(std::string_view line);
  /// A line for each cause that came more often than that, with its count and its last line.
  [[nodiscard]] std::vector<std::string> counts() const;

 private:
  struct Count {
    std::string last_line;
    uint64_t times = 0;
  };

  uint64_t lines_per_cause_;
  std::vector<Count> counts_;
  std::unordered_map<std::string, size_t> places_;  ///< in `counts_`, by cause
};

/// The last few causes of the lines that were withheld, to be shown if the program fails.
class WithheldLines {
 public:
  static constexpr size_t kMaxCauses = 8;

  /// Returns whether the line's cause was not among them.
  bool add(std::string_view line);
  /// Forgets the line's cause, and returns whether it was among them.
  bool remove(std::string_view line);
  /// The newest comes last.
  [[nodiscard]] const std::deque<std::string>& lines() const { return lines_; }

 private:
  std::deque<std::string> lines_;
};

/// How a withheld line is shown after a failure.
inline std::string recalled(std::string_view line) {
  return std::string("earlier, and perhaps harmless: ").append(line);
}

}  // namespace urnic::abi
