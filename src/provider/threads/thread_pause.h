// Keeps a process's other threads from running the program's code, without their being able to
// tell. No thread is interrupted: a pause succeeds only if each thread is already waiting in a call
// that the shim hooks, and a thread that wakes meanwhile waits in the hook.
//
// Nothing here allocates, throws, or takes a lock of the C library's.
#pragma once

#include <cstddef>

#include "provider/bare/range.h"

namespace urnic::provider {

struct Sleeper;

/// One may exist at a time, on a thread whose signals are held. It may last across a fork, and is
/// then destroyed in both processes. Until it ends, its thread must take no lock that another may
/// hold during a hooked wait.
class ThreadPause {
 public:
  ThreadPause();
  ThreadPause(const ThreadPause&) = delete;
  ThreadPause& operator=(const ThreadPause&) = delete;
  ~ThreadPause();

  /// Whether no other thread, nor any other process in this address space, can run the program's
  /// code until the pause ends. It is so in a process with one thread.
  [[nodiscard]] bool is_complete() const { return is_complete_; }
  /// Whether a thread, this one included, may touch those pages in spite of the pause. They hold
  /// the end of its stack, its control block, or something that it has passed to the call it waits
  /// in.
  [[nodiscard]] bool is_in_use(Range pages) const;

 private:
  bool stop_other_threads();
  void resume_other_threads();

  bool is_complete_ = false;
  bool holds_gates_ = false;
  const Sleeper* sleepers_ = nullptr;
  size_t sleeper_count_ = 0;
};

/// The program has made another process that runs in its address space. No later pause is complete.
void note_shared_address_space();

}  // namespace urnic::provider
