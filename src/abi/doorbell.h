// How a program tells the daemon which of its queues need attention. The doorbells of one device
// context are a three-level bitmap, so ringing never blocks or overflows, and the daemon reads one
// word to learn that nothing rang.
#pragma once

#include <linux/futex.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "abi/work_queue.h"

namespace urnic::abi {

class DoorbellPage {
 public:
  static constexpr uint32_t kFanOut = 64;
  static constexpr uint32_t kSlots = kFanOut * kFanOut * kFanOut;
  static_assert(kSlots >= kMaxQps + kMaxCqs);

  /// True if the daemon is asleep and it falls to this caller to wake it.
  [[nodiscard]] bool ring(uint32_t slot) {
    // Each of these releases the post, and the bits below it, to the exchange in take_bits().
    leaves_[slot / kFanOut].fetch_or(bit(slot));
    branches_[slot / kFanOut / kFanOut].fetch_or(bit(slot / kFanOut));
    root_.fetch_or(bit(slot / kFanOut / kFanOut));
    // Sequentially consistent with announce_sleep(): at least one side sees the other's write.
    return asleep_.load() != 0 && asleep_.exchange(0) != 0;
  }

  /// Calls `answer` with each slot that rang. False if none did.
  template <typename Answer>
  bool drain(Answer answer) {
    if (root_.load(std::memory_order_relaxed) == 0) return false;
    take_bits(root_, 0, [&](uint32_t branch) {
      take_bits(branches_[branch], branch,
                [&](uint32_t leaf) { take_bits(leaves_[leaf], leaf, answer); });
    });
    return true;
  }

  /// False if a doorbell has rung, so that the daemon must stay awake.
  [[nodiscard]] bool announce_sleep() {
    // Sequentially consistent with ring().
    asleep_.store(1);
    return root_.load() == 0;
  }
  void announce_waking() { asleep_.store(0, std::memory_order_relaxed); }

  /// While the daemon has no core to itself, a program that polls in vain should give way.
  void set_crowded(bool crowded) { crowded_.store(crowded ? 1 : 0, std::memory_order_relaxed); }
  [[nodiscard]] bool crowded() const { return crowded_.load(std::memory_order_relaxed) != 0; }

  /// A robust futex, which the daemon's thread for this context holds. However that thread ends,
  /// the kernel then marks it.
  std::atomic<uint32_t>& lifeline() { return lifeline_; }
  [[nodiscard]] bool is_lifeline_cut() const {
    // Acquire: the queues are read after the mark, which the kernel or ~Lifeline() releases.
    return (lifeline_.load(std::memory_order_acquire) & FUTEX_OWNER_DIED) != 0;
  }

 private:
  using Word = std::atomic<uint64_t>;

  static uint64_t bit(uint32_t index) { return uint64_t{1} << (index % kFanOut); }

  template <typename Visit>
  static void take_bits(Word& word, uint32_t index, const Visit& visit) {
    for (uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) {
      visit(index * kFanOut + std::countr_zero(bits));
    }
  }

  alignas(kBlockBytes) std::atomic<uint32_t> crowded_;
  std::atomic<uint32_t> lifeline_;
  alignas(kBlockBytes) std::atomic<uint32_t> asleep_;
  Word root_;
  std::array<Word, kFanOut> branches_;
  std::array<Word, size_t{kFanOut} * kFanOut> leaves_;
};

}  // namespace urnic::abi
