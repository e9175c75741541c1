// DPDK runs drivers' event handlers on an interrupt thread of its own, and some of them free what
// other threads are using. That thread holds this gate whenever it is awake, so whoever else holds
// it knows that no handler is running.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

namespace urnic::dataplane {

/// For the standard locks. The lcores share it.
class InterruptGate {
 public:
  void lock();
  /// Gives way to a thread that is waiting, which a polling loop would otherwise starve.
  bool try_lock_shared() {
    return waiting_.load(std::memory_order_relaxed) == 0 && mutex_.try_lock_shared();
  }
  void unlock() { mutex_.unlock(); }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  std::shared_mutex mutex_;
  std::atomic<unsigned> waiting_ = 0;
};

inline InterruptGate interrupt_gate;

/// These go round every epoll_wait of the process, and act only on the interrupt thread.
void release_gate_before_wait();
void take_gate_after_wait();

}  // namespace urnic::dataplane
