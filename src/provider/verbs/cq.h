// The program's end of a completion queue.
#pragma once

#include "abi/completion_queue.h"
#include "provider/datapath/attached_queues.h"
#include "provider/verbs/domains.h"

namespace urnic::provider {

/// ibv_cq_ex starts with the members of ibv_cq, so one object is both.
struct Cq : ibv_cq_ex, ForkGeneration {
  Cq(Context& owner, uint32_t entries)
      : ibv_cq_ex{}, owner(owner), ring(entries), memory(owner.arena().place(ring)) {}

  static Cq& of(ibv_cq_ex* cq) { return *static_cast<Cq*>(cq); }
  static Cq& of(ibv_cq* cq) { return of(reinterpret_cast<ibv_cq_ex*>(cq)); }

  /// How many entries from `first` on have been written, up to `most`. It needs the lock.
  [[nodiscard]] uint32_t count_ready(uint32_t first, uint32_t most = UINT32_MAX) const {
    const uint32_t limit = std::min(most, ring.depth() - (first - polled));
    uint32_t count = 0;
    while (count != limit && ring.is_ready(first + count)) ++count;
    return count;
  }
  /// Removes the completions of a QP that has been reset or destroyed. Takes the lock.
  void purge(uint32_t qp_number);
  /// If the daemon has gone and the CQ is empty, fills it with flushed work. True if it then has an
  /// entry. Takes the lock.
  [[gnu::cold]] bool flush_if_daemon_gone();

  Context& owner;
  abi::CompletionRing ring;
  Arena::Block memory;
  QueueLock lock;
  uint32_t polled = 0;
  const abi::Completion* current = nullptr;  ///< between ibv_start_poll and ibv_end_poll
  std::shared_ptr<tools::CqNotes> tool_notes;
  AttachedQueues attached_queues;
  UseCount::Reference parent_domain;
  LiveObject live{"CQ"};
};

/// Picks the polling functions. Fields are read on demand, so every reader is always installed.
void install_readers(ibv_cq_ex& cq, bool single_threaded);

}  // namespace urnic::provider
