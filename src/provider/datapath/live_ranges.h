// The memory that a context has registered. A small receive is copied into place by the poll, which
// may come after the program has deregistered the buffer and freed it.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <set>

namespace urnic::provider {

/// Thread-safe.
class LiveRanges {
 public:
  void add(uint64_t address, uint64_t length) {
    const std::scoped_lock lock(mutex_);
    ranges_.emplace(address, address + length);
  }

  /// The daemon must be done with the range, so that its last completion has been published.
  void remove(uint64_t address, uint64_t length) {
    const std::scoped_lock lock(mutex_);
    ranges_.extract({address, address + length});
    ++removals_;
  }

  /// While this is what it was when a CQ was last empty, all that the CQ carries has a live target.
  [[nodiscard]] uint64_t removals() const { return removals_.load(std::memory_order_acquire); }

  void copy_if_live(uint64_t address, const uint8_t* source, uint32_t length) {
    const std::scoped_lock lock(mutex_);
    for (auto range = ranges_.upper_bound({address, UINT64_MAX}); range != ranges_.begin();) {
      if ((--range)->second < address + length) continue;
      std::memcpy(reinterpret_cast<void*>(address), source, length);
      return;
    }
  }

 private:
  std::mutex mutex_;
  std::multiset<std::pair<uint64_t, uint64_t>> ranges_;  ///< start and end
  std::atomic<uint64_t> removals_ = 0;
};

}  // namespace urnic::provider
