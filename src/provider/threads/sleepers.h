// Asks the kernel whether the process's other threads are asleep within the shim's hooks.
#pragma once

#include <span>

#include "provider/bare/proc_files.h"
#include "provider/threads/wait.h"

namespace urnic::provider {

/// A thread that is asleep in a wait, or at the gate after one.
struct Sleeper {
  uintptr_t stack_pointer;
  WaitRecord record;
};

/// One may exist at a time.
class SleeperSearch {
 public:
  SleeperSearch();

  /// Every thread but this one and those that have ended. Nothing if any of them is not asleep in a
  /// hook, or if that cannot be told. The result is valid until the next search.
  [[nodiscard]] std::optional<std::span<const Sleeper>> find_all() const;

 private:
  [[nodiscard]] std::optional<Sleeper> find(uint32_t thread) const;
  [[nodiscard]] bool has_ended(uint32_t thread) const;

  ProcFile threads_{"/proc/self/task"};
  /// Another thread's stack is read through the kernel, since the thread may end and unmap it.
  ProcFile memory_{"/proc/thread-self/mem"};
  /// This thread's id as /proc numbers it, which may be for another PID namespace.
  uint64_t own_id_ = 0;
};

/// The count includes a main thread that has ended. Zero if /proc cannot be read.
size_t count_threads();

}  // namespace urnic::provider
