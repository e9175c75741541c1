// A quick test of whether a range is near memory that the shim keeps track of, so that unmapping
// other memory takes no lock.
#pragma once

#include <array>
#include <atomic>

#include "provider/bare/range.h"

namespace urnic::provider {

/// Changes need the MemoryLock.
class WatchedAddresses {
 public:
  void add(Range range) { change(range, 1); }
  /// Requires that it was added.
  void remove(Range range) { change(range, -1); }

  /// It may say yes wrongly, but never no.
  [[nodiscard]] bool may_overlap(Range range) const {
    const Range blocks = blocks_of(range);
    for (uint64_t block = blocks.start; block < blocks.end; ++block) {
      if (counts_[block % kCounters].load(std::memory_order_relaxed) != 0) return true;
    }
    return false;
  }

 private:
  static constexpr unsigned kBlockBits = 20;
  static constexpr uint64_t kCounters = 8192;

  static Range blocks_of(Range range) {
    if (range.is_empty()) return {};
    const uint64_t first = range.start >> kBlockBits;
    return {first, std::min(((range.end - 1) >> kBlockBits) + 1, first + kCounters)};
  }

  void change(Range range, int by) {
    const Range blocks = blocks_of(range);
    for (uint64_t block = blocks.start; block < blocks.end; ++block) {
      std::atomic<int>& count = counts_[block % kCounters];
      count.store(count.load(std::memory_order_relaxed) + by, std::memory_order_release);
    }
  }

  std::array<std::atomic<int>, kCounters> counts_{};
};

inline constinit WatchedAddresses watched_addresses;

/// Keeps a range watched while its entries are rewritten, since other threads look meanwhile.
class KeptWatched {
 public:
  explicit KeptWatched(Range range) : range_(range) { watched_addresses.add(range_); }
  KeptWatched(const KeptWatched&) = delete;
  KeptWatched& operator=(const KeptWatched&) = delete;
  ~KeptWatched() { watched_addresses.remove(range_); }

 private:
  Range range_;
};

}  // namespace urnic::provider
