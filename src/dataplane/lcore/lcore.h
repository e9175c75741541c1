// One polling thread: when it polls, when it sleeps, and how others wake or pause it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "config/settings.h"
#include "dataplane/lcore/cpu_contention.h"
#include "dataplane/lcore/doorbells.h"

namespace urnic::dataplane {

class Lcore {
 public:
  using Time = transport::Time;

  struct Work {
    /// False if there was nothing to do.
    std::function<bool(Time now)> run_pass;
    /// When the next pass is due, unless something wakes the lcore first.
    std::function<Time(Time now)> next_deadline;
  };

  /// `index` counts from 0.
  Lcore(unsigned index, config::PollMode mode);
  Lcore(const Lcore&) = delete;
  Lcore& operator=(const Lcore&) = delete;
  ~Lcore() { stop(); }

  void start(Work work);
  void stop();

  /// For any thread, once it has left work that `next_deadline` will see.
  void wake();
  void wake_on(int fd);

  /// For another thread. Returns when this one is between passes, where it stays until resume().
  void pause();
  void resume();

  // These are for its own thread, or while it is paused.
  void watch(Doorbells& doorbells);
  void unwatch(Doorbells& doorbells);
  [[nodiscard]] size_t watched() const { return doorbells_.size(); }

 private:
  void run();
  void set_crowded(bool crowded);
  void sleep(Time now);
  void wait_for_event(Time timeout);

  unsigned id_;
  config::PollMode mode_;
  Work work_;
  abi::Fd bell_;
  abi::Fd epoll_;
  Crowding crowding_;
  std::vector<Doorbells*> doorbells_;
  bool crowded_ = false;
  bool has_fine_timeouts_ = true;
  /// The lcore holds this except while it sleeps or is asked to pause, so a pass does not touch it.
  std::mutex running_;
  std::atomic<bool> pause_wanted_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> stopping_ = false;
};

/// All of a daemon's lcores. The first drives the ports and runs the control plane's commands.
class Lcores {
 public:
  explicit Lcores(const config::Settings& settings);

  [[nodiscard]] unsigned size() const { return lcores_.size(); }
  Lcore& operator[](unsigned index) { return *lcores_[index]; }

  /// Lets the first lcore use what the others own, for as long as it lives. These may nest.
  class Pause {
   public:
    explicit Pause(Lcores& lcores);
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Lcores& all_;
  };

 private:
  std::vector<std::unique_ptr<Lcore>> lcores_;
  unsigned pauses_ = 0;
};

}  // namespace urnic::dataplane
