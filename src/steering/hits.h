// What a rule has matched.
#pragma once

#include <atomic>
#include <cstdint>

namespace urnic::steering {

struct Hits {
  uint64_t packets = 0;
  uint64_t bytes = 0;

  bool operator==(const Hits&) const = default;
  Hits operator+(const Hits& other) const { return {packets + other.packets, bytes + other.bytes}; }
  Hits operator-(const Hits& other) const { return {packets - other.packets, bytes - other.bytes}; }
};

/// One thread at a time counts, and any may read.
class HitCounter {
 public:
  void count(uint64_t frame_bytes) {
    std::atomic_ref(hits_.packets).store(hits_.packets + 1, std::memory_order_relaxed);
    std::atomic_ref(hits_.bytes).store(hits_.bytes + frame_bytes, std::memory_order_relaxed);
  }
  [[nodiscard]] Hits read() const {
    return {std::atomic_ref(hits_.packets).load(std::memory_order_relaxed),
            std::atomic_ref(hits_.bytes).load(std::memory_order_relaxed)};
  }

 private:
  mutable Hits hits_;  ///< std::atomic_ref takes no constant
};

}  // namespace urnic::steering
