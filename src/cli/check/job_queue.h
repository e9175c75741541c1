// A thread that does jobs in the order in which they were posted.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace urnic::cli {

class JobQueue {
 public:
  JobQueue() = default;
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;
  ~JobQueue() { finish(); }

  void start();
  /// Never waits for a job. The job must not throw.
  void post(std::function<void()> job);
  /// Returns when all jobs are done.
  void finish();

 private:
  std::function<void()> take();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> jobs_;  ///< an empty one ends the thread
  std::thread thread_;
};

}  // namespace urnic::cli
