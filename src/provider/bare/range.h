// A range of addresses, or of offsets in a file.
#pragma once

#include <algorithm>
#include <cstdint>

namespace urnic::provider {

struct Range {
  [[nodiscard]] uint64_t length() const { return end - start; }
  [[nodiscard]] bool is_empty() const { return start >= end; }
  [[nodiscard]] Range within(Range other) const {
    return {std::max(start, other.start), std::min(end, other.end)};
  }
  [[nodiscard]] bool overlaps(Range other) const { return !within(other).is_empty(); }

  uint64_t start;
  uint64_t end;
};

}  // namespace urnic::provider
