// When pages move to the page file and back. A move copies the pages and then replaces their
// mapping, so it is made only while nothing else can store to them.
#pragma once

#include "provider/bare/transfer_lock.h"
#include "provider/memory/memory_lock.h"
#include "provider/threads/thread_pause.h"

namespace urnic::provider {

/// Moves pages to and from the page file. On first use it finds out whether that is safe, and keeps
/// the other threads paused until it is destroyed.
class Mover {
 public:
  explicit Mover(const MemoryLock& lock) : lock_(lock), table_(lock.table()) {}

  /// Adds spans for the whole pages of an area that have no span, and moves the pages that can
  /// move.
  void add_spans(const Area& area);
  /// Moves back a span that no region pins, and removes it. If that is not safe now, the span
  /// waits.
  void give_back(Span& span);
  /// Takes a span out of the page file, whether or not threads are running. Its regions then copy.
  /// False if the system refuses.
  bool unshare(Span& span, abi::CopyReason reason);

  bool can_move() { return !unsafe_to_move(); }
  /// Whether no other thread can run.
  bool is_paused() { return pause().is_complete(); }
  /// Whether the kernel or a device may be using any page of the process.
  bool has_kernel_access();
  /// Whether taking pages out of the page file now could lose the data of a transfer in progress.
  bool may_have_io_in_flight();
  bool is_in_use(Range pages) { return pause().is_in_use(pages); }

 private:
  const ThreadPause& pause() { return pause_ ? *pause_ : pause_.emplace(); }
  bool locks_out_transfers() { return (transfers_ ? *transfers_ : transfers_.emplace()).is_held(); }
  [[nodiscard]] std::optional<abi::CopyReason> unfit_for_moving(const Area& area) const;
  std::optional<abi::CopyReason> unsafe_to_move();
  void add_unadvised_spans(const Area& area);
  void move_in(const Area& area);
  void add_copied(const Area& area, abi::CopyReason reason);

  const MemoryLock& lock_;
  PageTable& table_;
  std::optional<ThreadPause> pause_;
  std::optional<TransferLock> transfers_;
  std::optional<bool> has_kernel_access_;
};

/// A span for pages that stay as they are.
Span span_in_place(const Area& area, abi::CopyReason reason);

}  // namespace urnic::provider
