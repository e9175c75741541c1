// How a program tells the daemon which of its queues need attention. A device context has a page of
// doorbells for each lcore that serves it. A page is a three-level bitmap, so ringing never blocks
// or overflows, and the lcore reads one word to learn that nothing rang.
#pragma once

#include <linux/futex.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "abi/work_queue.h"

namespace urnic::abi {

/// What a thread that polls in vain should do, given the other threads that want its core.
enum class Contention : uint32_t {
  kNone,   ///< there are cores to spare
  kYield,  ///< the other threads soon yield back
  kNap,    ///< they keep a core for a whole time slice
};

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

  /// Calls `answer` with each slot below `slots` that rang. False if no doorbell did.
  template <typename Answer>
  bool drain(uint32_t slots, Answer answer) {
    if (root_.load(std::memory_order_relaxed) == 0) return false;
    const uint32_t leaves = words_for(slots);
    take_bits(root_, 0, words_for(leaves), [&](uint32_t branch) {
      take_bits(branches_[branch], branch, leaves,
                [&](uint32_t leaf) { take_bits(leaves_[leaf], leaf, slots, answer); });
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

  // The rest is used only in a context's first page.

  void set_contention(Contention contention) {
    contention_.store(contention, std::memory_order_relaxed);
  }
  [[nodiscard]] Contention contention() const {
    return contention_.load(std::memory_order_relaxed);
  }

  /// A robust futex, which the daemon's thread for this context holds. However that thread ends,
  /// the kernel then marks it.
  std::atomic<uint32_t>& liveness_word() { return liveness_word_; }
  [[nodiscard]] bool is_daemon_leaving() const {
    // Acquire: the queues are read after the mark, which the kernel or ~LivenessWord() releases.
    return (liveness_word_.load(std::memory_order_acquire) & FUTEX_OWNER_DIED) != 0;
  }

 private:
  using Word = std::atomic<uint64_t>;

  static uint64_t bit(uint32_t index) { return uint64_t{1} << (index % kFanOut); }
  static uint32_t words_for(uint32_t bits) { return (bits + kFanOut - 1) / kFanOut; }

  /// It stops at `end`, so a program that sets every bit costs no more than one that rings its own.
  template <typename Visit>
  static void take_bits(Word& word, uint32_t index, uint32_t end, const Visit& visit) {
    for (uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) {
      const uint32_t position = index * kFanOut + std::countr_zero(bits);
      if (position >= end) return;
      visit(position);
    }
  }

  alignas(kBlockBytes) std::atomic<Contention> contention_;
  std::atomic<uint32_t> liveness_word_;
  alignas(kBlockBytes) std::atomic<uint32_t> asleep_;
  Word root_;
  std::array<Word, kFanOut> branches_;
  std::array<Word, size_t{kFanOut} * kFanOut> leaves_;
};

inline constexpr uint32_t kMaxDoorbellPages = 32;

/// A doorbell is known by one number, which has its page and its slot.
constexpr uint32_t doorbell_id(uint32_t page, uint32_t slot) {
  return page * DoorbellPage::kSlots + slot;
}
constexpr uint32_t page_of_doorbell(uint32_t id) {
  return id / DoorbellPage::kSlots % kMaxDoorbellPages;
}
constexpr uint32_t slot_of_doorbell(uint32_t id) { return id % DoorbellPage::kSlots; }

}  // namespace urnic::abi
