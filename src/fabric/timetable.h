// The time of the next event of each of a fixed number of sources. It is a tournament tree: each
// inner entry is a copy of the earlier of its two children.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "fabric/topology.h"

namespace urnic::fabric {

class Timetable {
 public:
  struct Entry {
    Time time = kNever;
    uint32_t source = 0;
  };

  explicit Timetable(size_t sources) : leaves_(std::bit_ceil(sources)), tree_(2 * leaves_) {}

  /// Of two with the same time, that of the lower source.
  [[nodiscard]] const Entry& first() const { return tree_[1]; }

  void set(uint32_t source, Time time) {
    size_t at = leaves_ + source;
    if (tree_[at].time == time) return;
    tree_[at] = {time, source};
    for (; at != 1; at /= 2) {
      // Which of the two wins cannot be predicted, so this is written to need no branch.
      const Entry& sibling = tree_[at ^ 1];
      const bool is_right = (at & 1) != 0;
      const uint32_t sibling_wins = -uint32_t{sibling.time - Time(is_right) < time};
      source ^= (source ^ sibling.source) & sibling_wins;
      time = Time(std::min(time.count(), sibling.time.count()));
      tree_[at / 2] = {time, source};
    }
  }

 private:
  size_t leaves_;
  std::vector<Entry> tree_;
};

}  // namespace urnic::fabric
