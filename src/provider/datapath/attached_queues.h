// The work queues that complete on one CQ. While the daemon lives, only it needs to know them. Once
// it has gone, the shim flushes them itself, as a driver does for a device that has died.
#pragma once

#include <functional>
#include <list>
#include <variant>

#include "provider/datapath/work_queues.h"
#include "provider/verbs/domains.h"

namespace urnic::provider {

/// Thread-safe.
class Feeders {
 public:
  using Queue = std::variant<SendQueue*, ReceiveQueue*>;
  /// Keeps a queue on the list.
  using Place = std::unique_ptr<Feeders, std::function<void(Feeders*)>>;

  [[nodiscard]] Place add(Queue queue, uint32_t qp_number);
  [[nodiscard]] bool any();

  /// Up to `room` completions for the work that remains. Those of the last call must all have been
  /// polled.
  std::vector<abi::Completion> flush(size_t room);
  /// Whether it has flushed nothing though it has an SRQ, whose receives may have gone to another
  /// CQ. Its poller would then have no way to learn that nothing more will come.
  [[nodiscard]] bool has_missed_out();

 private:
  struct Feeder {
    Queue queue;
    uint32_t qp_number;
  };

  std::mutex mutex_;
  std::list<Feeder> feeders_;
  bool has_flushed_ = false;
};

/// The queue of an SRQ, which cannot be destroyed while the claim is held.
ReceiveQueue& claim_srq(ibv_srq* srq, Users::Claim& claim);

}  // namespace urnic::provider
