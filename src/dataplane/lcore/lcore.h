// One polling thread. Every lcore runs the same loop over its own doorbells and tasks, and writes
// nothing that another lcore reads, but for the rings between them:
//
//   answer the doorbells; poll each task; run a call, if one waits; end programs' naps;
//   poll on, yield or sleep.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "config/settings.h"
#include "dataplane/dpdk/rcu.h"
#include "dataplane/lcore/cpu_contention.h"
#include "dataplane/lcore/doorbell_set.h"
#include "dataplane/lcore/reply_watch.h"
#include "dataplane/lcore/takeover.h"
#include "dataplane/lcore/task.h"

namespace urnic::dataplane {

class Lcore {
 public:
  /// `index` counts from 0. `rcu` must outlive it.
  Lcore(unsigned index, config::PollMode mode, Rcu& rcu);
  Lcore(const Lcore&) = delete;
  Lcore& operator=(const Lcore&) = delete;
  ~Lcore() { stop(); }

  [[nodiscard]] unsigned index() const { return index_; }

  // Before it starts.
  /// Tasks are polled in the order in which they were added.
  void add(Task& task) { tasks_.push_back(&task); }
  void wake_on(int fd) { watch_descriptor(fd, nullptr); }

  void start();
  void stop();

  /// For any thread, once it has left work that a task's next_deadline() will see.
  void wake();
  /// For any other thread. Runs `function` between two of the lcore's passes, waits for it, and
  /// passes on what it throws. No other lcore is held up. Until the lcore starts, the caller runs
  /// it.
  void call(const std::function<void()>& function);

  // For the lcore's own thread.
  void watch(Doorbells& doorbells);
  void unwatch(Doorbells& doorbells);
  /// Takes all of them, or throws and takes none. The other lcore must be waiting in a call.
  void take_doorbells(std::span<Doorbells* const> all, Lcore& from);
  Takeover& takeover() { return takeover_; }

 private:
  void run();
  bool run_pass(Time now, bool goes_on_polling);
  bool run_call();
  void yield();
  void sleep(Time now);
  void watch_descriptor(int fd, Doorbells* doorbells);
  void unwatch_descriptor(int fd);
  void wait_for_events(Time timeout);

  unsigned index_;
  config::PollMode mode_;
  Rcu& rcu_;
  std::vector<Task*> tasks_;
  abi::Fd bell_;
  abi::Fd epoll_;
  CpuContention contention_;
  ReplyWatch reply_watch_;
  DoorbellSet doorbells_;
  Time next_look_at_parked_{};
  bool has_fine_timeouts_ = true;
  Takeover takeover_{[this] { run(); }, [this] { wake(); }};

  // Other threads write these.
  alignas(abi::kBlockBytes) std::atomic<const std::function<void()>*> call_ = nullptr;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> is_running_ = false;
  std::mutex callers_;
  std::exception_ptr call_failure_;
  Semaphore call_done_;
};

/// All of a daemon's lcores.
class Lcores {
 public:
  explicit Lcores(const config::Settings& settings);

  [[nodiscard]] unsigned size() const { return lcores_.size(); }
  Lcore& operator[](unsigned index) { return *lcores_[index]; }
  Rcu& rcu() { return rcu_; }

  /// Calls `function(index)` on each lcore in turn.
  void call_each(const std::function<void(unsigned)>& function);

  // The same as Takeover's, for all lcores together.
  [[nodiscard]] uint64_t takeovers() const;
  [[nodiscard]] bool has_suspended_work() const;

  /// How many completion queues each lcore serves. It is for the holder of the control lock.
  std::vector<unsigned>& loads() { return loads_; }

 private:
  Rcu rcu_;
  std::vector<unsigned> loads_;
  std::vector<std::unique_ptr<Lcore>> lcores_;
};

}  // namespace urnic::dataplane
