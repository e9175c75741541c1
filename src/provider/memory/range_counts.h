// How many times each part of a line is covered by ranges that come and go.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "provider/memory/range.h"

namespace urnic::provider {

class RangeCounts {
 public:
  void add(Range range) { change(range, 1); }
  /// Requires that it was added.
  void remove(Range range) { change(range, -1); }
  [[nodiscard]] bool is_empty() const { return steps_.empty(); }

  /// The parts of `range` that nothing covers, in order.
  [[nodiscard]] std::vector<Range> gaps(Range range) const {
    std::vector<Range> found;
    for (auto next = steps_.upper_bound(range.start); !range.is_empty(); ++next) {
      const uint64_t end = next == steps_.end() ? range.end : std::min(range.end, next->first);
      if (count_before(next) == 0) found.push_back({range.start, end});
      if (next == steps_.end()) break;
      range.start = end;
    }
    return found;
  }

  [[nodiscard]] bool covers_any_of(Range range) const {
    const auto next = steps_.upper_bound(range.start);
    return count_before(next) != 0 || (next != steps_.end() && next->first < range.end);
  }

 private:
  using Steps = std::map<uint64_t, int64_t>;

  [[nodiscard]] int64_t count_before(Steps::const_iterator step) const {
    return step == steps_.begin() ? 0 : std::prev(step)->second;
  }

  void change(Range range, int64_t by) {
    if (range.is_empty()) return;
    const auto split = [&](uint64_t at) {
      return steps_.try_emplace(at, count_before(steps_.upper_bound(at))).first;
    };
    const auto first = split(range.start);
    const auto last = split(range.end);
    for (auto step = first; step != last; ++step) step->second += by;
    for (const auto edge : {last, first}) {
      if (edge->second == count_before(edge)) steps_.erase(edge);
    }
  }

  Steps steps_;  ///< the count from each point up to the next, which always has another count
};

}  // namespace urnic::provider
