// The steps of a history: how to have fewer, and which of them matter.
#pragma once

#include <algorithm>
#include <vector>

#include "report/record.h"

namespace urnic::report {

/// In order, each at most once.
using Steps = std::vector<uint64_t>;

/// Doubles the length of a step until the samples hold at most that many numbers and the busy
/// period has at most 1,024 steps, or until each series has one sample.
void coarsen(fabric::History& history, size_t max_numbers);

/// The busy period: the steps in which a port was paused, dropped a frame, or sent for at least a
/// fiftieth as long as any port did in any step. It leaves out a job's start-up and its pauses.
Steps find_busy_steps(const fabric::History& history);

/// The sum of one field over the samples that fall in `steps`.
template <typename Sample>
uint64_t sum_in(const std::vector<Sample>& samples, uint64_t Sample::* field, const Steps& steps) {
  uint64_t sum = 0;
  for (const Sample& sample : samples) {
    if (std::ranges::binary_search(steps, sample.step)) sum += sample.*field;
  }
  return sum;
}

/// Those of `steps` from `first` to `last`.
inline Steps steps_between(const Steps& steps, uint64_t first, uint64_t last) {
  if (first > last) return {};
  return {std::ranges::lower_bound(steps, first), std::ranges::upper_bound(steps, last)};
}

}  // namespace urnic::report
