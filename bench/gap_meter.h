// Finds the longest gap in a stream, both in elapsed time and in the lcore's own time.
//
// The lcore's own time is the elapsed time less the time that its thread waited for a CPU. What
// remains is the time in which it ran, whatever it did, and the time in which it slept.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "program.h"

namespace bench {

/// A duration, or a reading of CLOCK_MONOTONIC, which is also the clock of urnic's timestamps.
using Time = std::chrono::nanoseconds;

inline Time now() { return std::chrono::steady_clock::now().time_since_epoch(); }

class GapMeter {
 public:
  struct Longest {
    Time elapsed{};
    Time own{};
  };

  /// `schedstat` is the path of that file in /proc for the lcore's thread.
  explicit GapMeter(const char* schedstat) : file_(::open(schedstat, O_RDONLY | O_CLOEXEC)) {
    check(file_ >= 0, "open the lcore's schedstat");
    sample();
  }

  /// Notes how long the lcore has waited for a CPU so far. The closer the samples lie to the ends
  /// of a gap, the less waiting from outside the gap is taken off it.
  void sample() {
    std::array<char, 128> text{};
    long long waited = 0;
    check(::pread(file_, text.data(), text.size() - 1, 0) > 0 &&
              std::sscanf(text.data(), "%*s %lld", &waited) == 1,
          "read the lcore's schedstat");
    samples_.push_back({now(), Time(waited)});
  }

  /// Gaps must be added in order, each after a sample that was taken when it had ended.
  void add_gap(Time start, Time end) {
    while (samples_.size() > 1 && samples_[1].taken_at <= start) samples_.pop_front();
    const Time waited = samples_.back().waited - samples_.front().waited;
    longest_.elapsed = std::max(longest_.elapsed, end - start);
    longest_.own = std::max(longest_.own, end - start - waited);
  }

  /// The longest gaps since the last call.
  Longest take_longest() { return std::exchange(longest_, {}); }

 private:
  struct Sample {
    Time taken_at;
    Time waited;
  };

  int file_;
  std::deque<Sample> samples_;
  Longest longest_;
};

}  // namespace bench
