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
class Lifeline {
 public:
  explicit Lifeline(std::atomic<uint32_t>& word);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  /// Must run on the thread that made it.
  ~Lifeline();

 private:
  std::atomic<uint32_t>& word_;
  robust_list_head head_{};
  robust_list entry_{};
  robust_list_head* displaced_ = nullptr;
};

}  // namespace urnic::ctrl
