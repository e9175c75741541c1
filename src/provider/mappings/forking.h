// Gives a forked child a snapshot of its own. Moved pages are a shared mapping, which the kernel
// would let the child share.
#pragma once

#include "provider/memory/moves.h"

namespace urnic::provider {

/// Construct this just before the system call, inside every fork handler and the allocator's locks,
/// so that no store falls between the snapshot and the fork. It is destroyed in both processes.
class ForkSnapshot {
 public:
  /// `child_stack` is the top of the child's stack, if it has one of its own.
  explicit ForkSnapshot(const void* child_stack = nullptr);
  ForkSnapshot(const ForkSnapshot&) = delete;
  ForkSnapshot& operator=(const ForkSnapshot&) = delete;
  ~ForkSnapshot();

  /// If the snapshot is not ready, the fork must fail with ENOMEM.
  [[nodiscard]] bool is_ready() const { return is_ready_; }
  /// The child must call this before it does anything else.
  void install(bool has_own_descriptors);

 private:
  bool take(const void* child_stack);

  MemoryLock lock_;
  std::optional<Mover> mover_;
  BareVector<Span*> spans_;
  BareVector<Area> wiped_;
  Range copies_{};  ///< the pages of each span in turn
  bool is_ready_ = true;
};

}  // namespace urnic::provider
