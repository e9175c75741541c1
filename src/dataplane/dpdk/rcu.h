// Read-copy-update, by DPDK's quiescent states. An lcore reads the flow rules and the tables of
// keys and queue pairs without a lock, and keeps nothing of them from one pass to the next. A
// thread that has replaced part of them waits here before it frees or reuses the old part.
#pragma once

#include <cstdlib>
#include <memory>

struct rte_rcu_qsbr;

namespace urnic::dataplane {

class Rcu {
 public:
  /// The readers are numbered from 0, and start offline.
  explicit Rcu(unsigned readers);

  // For each reader's own thread.
  void go_online(unsigned reader);
  /// Nobody waits for a reader that is offline, so one that sleeps need not be woken.
  void go_offline(unsigned reader);
  void end_pass(unsigned reader);

  /// Returns once every reader has ended the pass that it was in. It stops none of them. Any number
  /// of threads may wait at once, but no reader that is online.
  void wait_for_readers();

 private:
  std::unique_ptr<rte_rcu_qsbr, void (*)(void*)> state_{nullptr, std::free};
};

}  // namespace urnic::dataplane
