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
  /// The range must have been added.
  void remove(Range range) { change(range, -1); }

  /// May give a false positive, but never a false negative.
  [[nodiscard]] bool may_overlap(Range range) const {
    // During a change, a count may pass from one table to another unseen.
    const unsigned before = version_;
    return before % 2 != 0 || is_counted(range) || version_ != before;
  }

 private:
  // Addresses are counted by block and, where a range covers only part of a block, by page too.
  static constexpr unsigned kBlockBits = 20;
  static constexpr unsigned kPageBits = 12;
  static constexpr uint64_t kBlockCounters = 8192;
  static constexpr uint64_t kPageCounters = 65536;

  /// The numbers of the blocks or pages that the range touches, but no more than `limit`.
  static Range units_of(Range range, unsigned bits, uint64_t limit) {
    if (range.is_empty()) return {};
    const uint64_t first = range.start >> bits;
    return {first, std::min(((range.end - 1) >> bits) + 1, first + limit)};
  }
  static Range addresses_of(uint64_t block) {
    return {block << kBlockBits, (block + 1) << kBlockBits};
  }

  [[nodiscard]] bool is_counted(Range range) const {
    const Range blocks = units_of(range, kBlockBits, kBlockCounters);
    for (uint64_t block = blocks.start; block < blocks.end; ++block) {
      if (whole_blocks_[block % kBlockCounters] != 0) return true;
      if (part_blocks_[block % kBlockCounters] == 0) continue;
      // The counters wrap around, so a longer range hits each counter for several blocks.
      if (blocks.length() == kBlockCounters) return true;
      const Range pages = units_of(range.within(addresses_of(block)), kPageBits, kPageCounters);
      for (uint64_t page = pages.start; page < pages.end; ++page) {
        if (pages_[page % kPageCounters] != 0) return true;
      }
    }
    return false;
  }

  void change(Range range, int by) {
    // Release: a thread that sees a new count in may_overlap() also sees the odd version.
    const auto count = [&](std::atomic<int>& counter) {
      counter.store(counter.load(std::memory_order_relaxed) + by, std::memory_order_release);
    };
    ++version_;
    const Range blocks = units_of(range, kBlockBits, kBlockCounters);
    for (uint64_t block = blocks.start; block < blocks.end; ++block) {
      const Range part = range.within(addresses_of(block));
      if (part.length() == uint64_t{1} << kBlockBits || blocks.length() == kBlockCounters) {
        count(whole_blocks_[block % kBlockCounters]);
        continue;
      }
      count(part_blocks_[block % kBlockCounters]);
      const Range pages = units_of(part, kPageBits, kPageCounters);
      for (uint64_t page = pages.start; page < pages.end; ++page) {
        count(pages_[page % kPageCounters]);
      }
    }
    ++version_;
  }

  std::atomic<unsigned> version_ = 0;  ///< odd during a change
  std::array<std::atomic<int>, kBlockCounters> whole_blocks_{};
  std::array<std::atomic<int>, kBlockCounters> part_blocks_{};
  std::array<std::atomic<int>, kPageCounters> pages_{};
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
