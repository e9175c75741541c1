// All that a check has found, in all its processes.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cli/check/suppressions.h"

namespace urnic::cli {

/// A forged tally must not wrap a sum round to 0.
inline void add_occurrences(uint64_t& sum, uint64_t count) {
  sum += std::min(count, UINT64_MAX - sum);
}

struct ReportedStack {
  std::string title;
  std::vector<Frame> frames;
};

/// The findings that have one kind and the same identifying stacks.
struct CheckReport {
  [[nodiscard]] bool is_error() const { return suppression == nullptr && !details.is_leak(); }

  FindingDetails details;
  std::vector<ReportedStack> stacks;
  const Suppression* suppression = nullptr;
  uint64_t count = 0;
  size_t process_count = 0;
};

struct CheckResults {
  [[nodiscard]] bool has_failed() const {
    return !gaps.empty() || std::ranges::any_of(reports, &CheckReport::is_error);
  }
  [[nodiscard]] uint64_t occurrences_taken_by(const Suppression& rule) const {
    uint64_t sum = 0;
    for (const CheckReport& report : reports) {
      if (report.suppression == &rule) add_occurrences(sum, report.count);
    }
    return sum;
  }

  std::vector<CheckReport> reports;  ///< in the order in which they became known
  std::vector<std::string> gaps;     ///< the reasons why some findings may be missing
  size_t process_count = 0;
  std::optional<uint32_t> seed;  ///< of --check=timing
};

}  // namespace urnic::cli
