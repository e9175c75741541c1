// The checker's locks are taken inside the program's allocator. So whoever holds one must not
// allocate with malloc, take the MemoryLock, or wait for a lock that is held while allocating.
#pragma once

#include <mutex>

namespace urnic::provider::check {

/// A mutex that knows which threads hold one of its `Family`.
template <typename Family>
class TrackedMutex {
 public:
  void lock() {
    ++held;
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    --held;
  }

  /// Whether this thread holds any of them, as it may when a signal handler unmaps memory or exits.
  static bool is_held_here() { return held != 0; }

 private:
  static inline constinit thread_local unsigned held = 0;
  std::mutex mutex_;
};

using CheckerMutex = TrackedMutex<struct Checker>;

}  // namespace urnic::provider::check
