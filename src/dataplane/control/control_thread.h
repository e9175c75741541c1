// The thread for all that is not the packet path: ARP and NDP, QP1 and the services behind it,
// taps, and the state of links. It runs under the control lock. So do the commands of the control
// socket, each on its connection's thread, which spares them a trip to this one.
//
// No lcore takes the lock, or waits for anyone who has it.
#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "abi/fd.h"
#include "dataplane/lcore/task.h"
#include "mad/clock.h"

namespace urnic::dataplane {

class ControlThread {
 public:
  /// Does what is to be done, and returns when it must next be called at the latest. It adds to
  /// `watched` the descriptors that should end the wait.
  using Work = std::function<Time(Time now, std::vector<pollfd>& watched)>;

  ControlThread();
  ControlThread(const ControlThread&) = delete;
  ControlThread& operator=(const ControlThread&) = delete;
  ~ControlThread() { stop(); }

  void start(Work work);
  void stop();

  /// Runs `function` under the control lock, on the calling thread. Calls do not nest.
  template <typename Function>
  auto call(Function&& function) {
    const Lock lock(*this);
    return std::forward<Function>(function)();
  }

  /// For any thread, once it has left something that the work will see.
  void wake();
  /// Its timers run under the control lock.
  mad::Clock& clock() { return clock_; }

 private:
  class Lock {
   public:
    explicit Lock(ControlThread& control);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    ControlThread& control_;
  };

  void lock();
  void run(const std::stop_token& stop, const Work& work);

  /// A thread waits for the lock inside this, so that the last holder cannot take it again at once.
  std::mutex queue_;
  std::mutex mutex_;
  mad::Clock clock_;
  Time next_run_{};
  abi::Fd bell_;
  std::atomic<bool> is_woken_ = false;
  std::jthread thread_;
};

}  // namespace urnic::dataplane
