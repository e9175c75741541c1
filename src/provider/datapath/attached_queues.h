// The work queues that complete on one CQ. The shim needs this list only once the daemon has gone.
// It then flushes the queues itself, as a driver does after a fatal device error.
#pragma once

#include <functional>
#include <list>
#include <variant>

#include "provider/datapath/work_queues.h"
#include "provider/verbs/domains.h"

namespace urnic::provider {

/// Thread-safe.
class AttachedQueues {
 public:
  using Queue = std::variant<SendQueue*, ReceiveQueue*>;
  /// Keeps a queue on the list until the link is destroyed.
  using Link = std::unique_ptr<AttachedQueues, std::function<void(AttachedQueues*)>>;

  [[nodiscard]] Link add(Queue queue, uint32_t qp_number);
  [[nodiscard]] bool any();

  /// Returns up to `room` flush completions for the outstanding work requests. The completions of
  /// the previous call must all have been polled.
  std::vector<abi::Completion> flush(size_t room);
  /// Whether an SRQ is attached but this CQ has had no flush completion, as when the SRQ's receives
  /// were flushed to another CQ. Only an error can then tell the poller that nothing will come.
  [[nodiscard]] bool lacks_flush_completion();

 private:
  struct Entry {
    Queue queue;
    uint32_t qp_number;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
  bool has_flushed_ = false;
};

/// The queue of an SRQ, which cannot be destroyed while `reference` is held.
ReceiveQueue& acquire_srq(ibv_srq* srq, UseCount::Reference& reference);

}  // namespace urnic::provider
