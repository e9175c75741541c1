// Frames that wait their turn on one lcore. It owns their buffers.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "dataplane/dpdk/mempool.h"

namespace urnic::dataplane {

class FrameQueue {
 public:
  FrameQueue() { frames_.reserve(size_t{4} * kBurst); }
  FrameQueue(FrameQueue&&) = default;
  FrameQueue& operator=(FrameQueue&& other) noexcept {
    frames_.swap(other.frames_);
    return *this;
  }
  ~FrameQueue() { free_frames(all()); }

  [[nodiscard]] bool empty() const { return frames_.empty(); }
  [[nodiscard]] size_t size() const { return frames_.size(); }
  [[nodiscard]] std::span<rte_mbuf*> all() { return frames_; }

  void push(rte_mbuf* frame) { frames_.push_back(frame); }
  /// Forgets the oldest frames, which the caller has given away.
  void forget(size_t count) {
    frames_.erase(frames_.begin(), frames_.begin() + static_cast<ptrdiff_t>(count));
  }
  /// Moves the oldest frames to `taken`, and returns how many that was.
  unsigned pop(std::span<rte_mbuf*> taken) {
    const size_t count = std::min(taken.size(), frames_.size());
    std::copy_n(frames_.begin(), count, taken.begin());
    forget(count);
    return count;
  }

 private:
  std::vector<rte_mbuf*> frames_;
};

}  // namespace urnic::dataplane
