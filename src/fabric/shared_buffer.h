// A switch's packet memory. Its thresholds are dynamic, as in merchant switch chips: they are a
// share of what is still free, so one queue can have much of the buffer, and many a little each.
#pragma once

#include <algorithm>
#include <cstdint>

namespace urnic::fabric {

class SharedBuffer {
 public:
  /// The frames of one priority that came in by one port, and are still in the switch.
  class Ingress {
    friend SharedBuffer;

    uint64_t shared_bytes_ = 0;
    uint64_t headroom_bytes_ = 0;
  };

  explicit SharedBuffer(uint64_t bytes) : size_(bytes) {}

  /// Whether a lossy queue may take another frame. A lone queue can so have half of the buffer.
  [[nodiscard]] bool admits(uint64_t queue_bytes, uint64_t frame_bytes) const {
    return queue_bytes + frame_bytes <= free_bytes();
  }
  void take(Ingress& ingress, uint64_t bytes) {
    ingress.shared_bytes_ += bytes;
    used_ += bytes;
  }
  /// For a lossless frame that was on its way when its port was paused.
  static void take_headroom(Ingress& ingress, uint64_t bytes) { ingress.headroom_bytes_ += bytes; }
  /// The headroom is emptied first.
  void release(Ingress& ingress, uint64_t bytes) {
    const uint64_t from_headroom = std::min(bytes, ingress.headroom_bytes_);
    ingress.headroom_bytes_ -= from_headroom;
    ingress.shared_bytes_ -= bytes - from_headroom;
    used_ -= bytes - from_headroom;
  }

  [[nodiscard]] bool must_pause(const Ingress& ingress) const {
    return ingress.shared_bytes_ > pause_threshold();
  }
  [[nodiscard]] bool may_resume(const Ingress& ingress) const {
    return ingress.headroom_bytes_ == 0 &&
           (ingress.shared_bytes_ == 0 ||
            ingress.shared_bytes_ + kResumeOffset <= pause_threshold());
  }

 private:
  /// Two of RoCE's largest payloads.
  static constexpr uint64_t kResumeOffset = 8 << 10;

  [[nodiscard]] uint64_t free_bytes() const { return used_ < size_ ? size_ - used_ : 0; }
  [[nodiscard]] uint64_t pause_threshold() const { return free_bytes() / 4; }

  uint64_t size_;
  uint64_t used_ = 0;
};

}  // namespace urnic::fabric
