// Completion queues in shared memory. The daemon writes an entry's owner bit last, and its meaning
// flips on each lap of the ring, so a poll reads only the entry itself.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "abi/work_queue.h"

namespace urnic::abi {

enum class Arming : uint32_t { kOff, kSolicited, kAny };

/// The futex on which a program's threads nap while a queue is empty. It is odd once a thread has
/// announced a nap, and the daemon adds one to end that nap, so no thread sleeps on a stale value.
class NapWord {
 public:
  /// Returns the value to sleep on. The thread must then look once more for what it awaits.
  uint32_t announce_nap() {
    const uint32_t value = word_.fetch_or(1, std::memory_order_relaxed) | 1;
    // Pairs with the fence that the daemon has between its news and end_naps().
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return value;
  }

  /// True if a nap was announced, so that the caller must wake the futex.
  [[nodiscard]] bool end_naps() {
    const uint32_t value = word_.load(std::memory_order_relaxed);
    if (value % 2 == 0) return false;
    // Releases the news to a thread that announces its nap after this.
    word_.store(value + 1, std::memory_order_release);
    return true;
  }

 private:
  std::atomic<uint32_t> word_;
};

struct CompletionRecord {
  alignas(kBlockBytes) std::atomic<uint32_t> polled;
  /// The program sets it; the daemon clears it as it sends the event.
  alignas(kBlockBytes) std::atomic<Arming> arming;
  /// The daemon sets it when the queue gets its first queue pair, and so its lcore.
  std::atomic<uint32_t> doorbell;
  NapWord nap_word;
};

struct Completion {
  uint64_t wr_id;
  uint64_t cookie;     ///< what the program named the work queue when it made it
  uint64_t timestamp;  ///< nanoseconds of CLOCK_MONOTONIC
  uint32_t byte_length;
  uint32_t operand;  ///< immediate data in network order, or the key that was invalidated
  uint32_t qp_number;
  uint32_t source_qp;
  uint32_t flow_tag;
  uint16_t entry_index;  ///< the work queue's entries up to this one are free again
  uint16_t vlan;
  uint8_t status;  ///< ibv_wc_status
  uint8_t opcode;  ///< ibv_wc_opcode
  uint8_t flags;   ///< ibv_wc_flags
  uint8_t service_level;
  uint8_t vendor_error;
  uint8_t has_explanation;        ///< the daemon has something new to say about this QP
  std::array<uint8_t, 8> unused;  ///< gives each entry a cache line of its own
  uint8_t followers;  ///< roughly how many entries come right after it, as a hint to prefetch
  uint8_t owner;
};
static_assert(sizeof(Completion) == kBlockBytes);
static_assert(kMaxWorkRequests <= UINT16_MAX);

/// Where things are in a completion queue's memory, which starts out as zeros.
class CompletionRing {
 public:
  explicit CompletionRing(uint32_t entries) : depth_(std::bit_ceil(entries)) {}

  [[nodiscard]] size_t bytes() const {
    return sizeof(CompletionRecord) + size_t{depth_} * sizeof(Completion);
  }
  void place_at(uint8_t* memory) { memory_ = memory; }

  [[nodiscard]] uint32_t depth() const { return depth_; }
  [[nodiscard]] CompletionRecord& record() const {
    return *reinterpret_cast<CompletionRecord*>(memory_);
  }
  [[nodiscard]] Completion& entry(uint32_t index) const { return entries()[index & (depth_ - 1)]; }

  /// Acquires the entry, and the data that it announces. It pairs with release().
  [[nodiscard]] bool is_ready(uint32_t index) const {
    return std::atomic_ref(entry(index).owner).load(std::memory_order_acquire) == owner_at(index);
  }

  void fill(uint32_t index, const Completion& completion, uint8_t followers) const {
    std::memcpy(&entry(index), &completion, offsetof(Completion, followers));
    entry(index).followers = followers;
  }
  /// Releases the entry and every write before it, and ends the reads of the work that it
  /// completes.
  void release(uint32_t index) const {
    std::atomic_ref(entry(index).owner).store(owner_at(index), std::memory_order_release);
  }
  void publish(uint32_t index, const Completion& completion) const {
    fill(index, completion, 0);
    release(index);
  }

 private:
  [[nodiscard]] Completion* entries() const {
    return reinterpret_cast<Completion*>(memory_ + sizeof(CompletionRecord));
  }
  [[nodiscard]] uint8_t owner_at(uint32_t index) const { return (index & depth_) == 0 ? 1 : 0; }

  uint8_t* memory_ = nullptr;
  uint32_t depth_;
};

}  // namespace urnic::abi
