// Under --check=timing, the daemon sees a send queue's new entries as late as it may: once the
// program has found a CQ empty, and so is waiting for something. A correct program may also wait
// where the shim cannot see it, so a thread ends each hold at a deadline.
#pragma once

#include <condition_variable>
#include <map>
#include <optional>
#include <random>
#include <unordered_map>
#include <unordered_set>

#include "provider/check/findings/stacks.h"
#include "provider/verbs/qp.h"

namespace urnic::provider::check {

/// Thread-safe. It allocates, so its caller must not hold the checker's lock.
class HeldSends {
 public:
  explicit HeldSends(uint32_t seed) : random_(seed) {}

  /// `count` is the result of SendQueue::publish_later(). It needs the send queue's lock.
  void hold(Qp& qp, uint32_t count, const Stack* stack);
  /// The program is waiting, so each hold ends after its own short delay.
  void hasten();
  void release(Qp& qp);
  /// The daemon never sees the QP's held entries, or those of any of the context's QPs.
  void discard(Qp& qp);
  /// For a verb that has ended the QP's work. If some was held, a peer may now wait for it in vain.
  void explain_loss(Qp& qp, const char* verb);
  void discard_all_of(const Context& context);
  /// For the end of the process, so that a leak checker finds no thread.
  void stop_thread();

 private:
  using Clock = std::chrono::steady_clock;
  using Deadlines = std::multimap<Clock::time_point, Qp*>;
  struct Hold {
    uint32_t count;
    const Stack* stack;
    Clock::time_point earliest;
    Deadlines::iterator deadline;
  };

  void end_hold(Qp& qp, bool reveals);
  void release_due(Clock::time_point now);
  void wake_thread();
  void start_thread();
  void run_thread();

  TrackedMutex<HeldSends> mutex_;
  std::mt19937 random_;
  std::unordered_map<Qp*, Hold> holds_;
  Deadlines deadlines_;
  std::unordered_set<Qp*> unhastened_;
  std::atomic<bool> has_holds_ = false;
  /// The longest hold for each call that posts. It shrinks each time that it runs out, so that a
  /// program which never polls is slow only at first.
  std::unordered_map<const Stack*, Clock::duration> longest_holds_;

  /// Not a std::thread, whose state a forked child would seem to have leaked.
  std::optional<pthread_t> thread_;
  std::condition_variable_any changed_;
  Clock::time_point wake_time_;
  bool is_thread_running_ = false;
  bool is_stopping_ = false;
};

}  // namespace urnic::provider::check
