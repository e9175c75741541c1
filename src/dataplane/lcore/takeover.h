// Keeps an lcore going while its thread waits for a program's page.
//
// A copy by system call waits for as long as the page takes to fault, and no signal ends the wait.
// So a watchdog samples the lcore while it makes such calls. If it finds the thread asleep in one,
// it starts another thread, which suspends the first one's work and runs the lcore in its place.
// When the call returns, the first thread waits for the end of a pass, resumes its work and carries
// on as the lcore, and the other thread ends. Only one thread runs the lcore at any time.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "dataplane/lcore/semaphore.h"

namespace urnic::dataplane {

/// Work that another thread can set aside.
class Suspendable {
 public:
  virtual ~Suspendable() = default;
  /// Returns what puts it back.
  virtual std::function<void()> suspend() = 0;
};

class Takeover {
 public:
  /// `run` runs the lcore until it is stopped, or is_wanted_back(). `wake` ends its sleep.
  Takeover(std::function<void()> run, std::function<void()> wake)
      : run_(std::move(run)), wake_(std::move(wake)) {}

  /// Runs the lcore on the calling thread, whose CPUs and name the other threads inherit.
  void run_first();
  /// Waits for all the threads, once the lcore has been told to stop and no call is waiting.
  void join();

  // For the thread that runs the lcore, around a call that may wait.
  void enter(Suspendable& work);
  void leave();
  /// Whether a thread has returned from its call, and waits to run the lcore again.
  [[nodiscard]] bool is_wanted_back() const {
    return returned_.load(std::memory_order_relaxed) != 0;
  }

  // For any thread.
  /// How often a call has had another thread put in its place.
  [[nodiscard]] uint64_t count() const { return count_; }
  /// Whether such a call has yet to resume its work.
  [[nodiscard]] bool has_suspended_work() const { return suspended_ != 0; }

 private:
  void watch(const std::stop_token& stop);
  void wait_for_calls();
  bool take_over_if_blocked(uint64_t call);
  void run_in_place_of(uint64_t call);
  void end_thread(bool ran_lcore);

  std::function<void()> run_;
  std::function<void()> wake_;

  /// The number of the call in progress, or zero. Whoever clears it has the lcore.
  std::atomic<uint64_t> call_ = 0;
  std::atomic<uint64_t> last_call_ = 0;
  std::atomic<pid_t> caller_ = 0;  ///< the thread that made the last call
  Suspendable* work_ = nullptr;    ///< that the last call was for
  std::atomic<bool> is_watching_ = false;
  Semaphore first_call_;
  std::atomic<unsigned> returned_ = 0;
  std::atomic<unsigned> suspended_ = 0;
  std::atomic<uint64_t> count_ = 0;

  std::mutex mutex_;  ///< guards the members below
  std::condition_variable changed_;
  bool has_runner_ = true;
  unsigned threads_ = 0;
  std::map<uint64_t, std::function<void()>> resumers_;  ///< by call
  std::jthread watchdog_;
};

}  // namespace urnic::dataplane
