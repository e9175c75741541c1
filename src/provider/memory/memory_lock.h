// The lock on the process's page table, which records what regions have pinned.
//
// A hook takes the lock inside the program's allocator. So whoever holds it must not allocate with
// malloc, throw, or take any lock that is held while allocating.
#pragma once

#include <atomic>

#include "provider/daemon/guards.h"
#include "provider/memory/advised_pages.h"
#include "provider/memory/page_table.h"

namespace urnic::provider {

/// The lock also blocks the thread's signals, since a handler may unmap memory or store to moving
/// pages.
class MemoryLock {
 public:
  MemoryLock();
  MemoryLock(const MemoryLock&) = delete;
  MemoryLock& operator=(const MemoryLock&) = delete;
  ~MemoryLock();

  /// Whether this thread holds the lock. A call that a hook passes on may come back through another
  /// hook.
  static bool is_held_here();
  /// Whether a call on `pages` may affect the page table, and this thread does not hold the lock
  /// yet.
  static bool is_needed_for(Range pages) {
    return watched_addresses.may_overlap(pages) && !is_held_here();
  }
  /// Whether any page has ever moved, and so may have divided a mapping that the program made.
  static inline std::atomic<bool> has_moved_pages = false;

  [[nodiscard]] PageTable& table() const;
  [[nodiscard]] AdvisedPages& advised() const;
  /// Gives a forked child an empty page table.
  void start_new_table(bool closes_file) const;

 private:
  SignalsHeld signals_;
};

}  // namespace urnic::provider
