// Lets a program that only polls memory learn, with no system call, that the daemon has gone.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <cstdint>

namespace urnic::ctrl {

/// Has FUTEX_OWNER_DIED set in a shared word when it is destroyed, or its thread is killed.
///
/// A robust pthread mutex would do that too, but keeps list pointers beside the word, where the
/// program could rewrite them. This list is private, and stands in for the C library's meanwhile.
class LivenessWord {
 public:
  explicit LivenessWord(std::atomic<uint32_t>& word);
  LivenessWord(const LivenessWord&) = delete;
  LivenessWord& operator=(const LivenessWord&) = delete;
  /// Must run on the thread that made it.
  ~LivenessWord();

 private:
  std::atomic<uint32_t>& word_;
  robust_list_head head_{};
  robust_list entry_{};
  robust_list_head* displaced_ = nullptr;
};

}  // namespace urnic::ctrl
