#include "cli/check/job_queue.h"

namespace urnic::cli {

void JobQueue::start() {
  thread_ = std::thread([this] {
    while (const std::function<void()> job = take()) job();
  });
}

void JobQueue::post(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  posted_.notify_one();
}

void JobQueue::finish() {
  if (!thread_.joinable()) return;
  post({});
  thread_.join();
}

std::function<void()> JobQueue::take() {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [this] { return !jobs_.empty(); });
  std::function<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace urnic::cli
