#include "dataplane/lcore/takeover.h"

#include <fmt/format.h>
#include <pthread.h>
#include <rte_lcore.h>

#include <fstream>
#include <system_error>

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;

constexpr auto kSampleInterval = 5ms;
/// One slow page is often followed by more, so the samples then come this often for a while.
constexpr auto kCloseSampleInterval = 250us;
constexpr unsigned kCloseSamples = 4000;
/// Longer than a call that finds its pages present.
constexpr auto kLongCall = 200us;

thread_local uint64_t own_call = 0;

/// A thread that has only lost its core would be no better replaced.
bool is_runnable(pid_t thread) {
  // The line reads "1234 (name) R ...".
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/self/task/{}/stat", thread)), line);
  return line.find(") R ") != std::string::npos;
}

}  // namespace

void Takeover::run_first() {
  {
    const std::scoped_lock lock(mutex_);
    ++threads_;
    watchdog_ = std::jthread([this, lcore_id = rte_lcore_id()](const std::stop_token& stop) {
      // Its threads stand in for the lcore, and so use the lcore's caches of buffers.
      RTE_PER_LCORE(_lcore_id) = lcore_id;
      watch(stop);
    });
    ::pthread_setname_np(watchdog_.native_handle(), "watchdog");
  }
  run_();
  // DPDK keeps this thread, even if another has become the lcore.
  ::pthread_setname_np(::pthread_self(), "retired");
  end_thread(true);
}

void Takeover::join() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return threads_ == 0; });
  std::jthread watchdog = std::move(watchdog_);
  lock.unlock();
  watchdog.request_stop();
  first_call_.post();
}

void Takeover::enter(Suspendable& work) {
  static thread_local const pid_t own_id = ::gettid();
  work_ = &work;
  own_call = last_call_.load(std::memory_order_relaxed) + 1;
  last_call_.store(own_call, std::memory_order_relaxed);
  caller_.store(own_id, std::memory_order_relaxed);
  // Releases the lcore's state to a thread that takes over. It is sequentially consistent with
  // wait_for_calls(): either this sees the watchdog asleep, or the watchdog sees the call.
  call_.store(own_call);
  if (!is_watching_.load() && !is_watching_.exchange(true)) first_call_.post();
}

void Takeover::leave() {
  if (uint64_t call = own_call; call_.compare_exchange_strong(call, 0)) return;
  const int error = errno;
  ++returned_;
  wake_();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !has_runner_; });
  has_runner_ = true;
  --returned_;
  resumers_.extract(own_call).mapped()();
  --suspended_;
  errno = error;
}

void Takeover::watch(const std::stop_token& stop) {
  unsigned close_samples_left = 0;
  uint64_t last_seen = 0;
  while (!stop.stop_requested()) {
    const uint64_t call = call_;
    if (call != 0 && take_over_if_blocked(call)) close_samples_left = kCloseSamples;
    const uint64_t last_call = last_call_.load(std::memory_order_relaxed);
    if (call == 0 && std::exchange(last_seen, last_call) == last_call) wait_for_calls();
    if (stop.stop_requested()) return;
    if (close_samples_left == 0) {
      std::this_thread::sleep_for(kSampleInterval);
    } else {
      --close_samples_left;
      std::this_thread::sleep_for(kCloseSampleInterval);
    }
  }
}

/// So that an lcore which makes no such call has no watchdog waking beside it.
void Takeover::wait_for_calls() {
  is_watching_ = false;
  if (call_ == 0 || is_watching_.exchange(true)) first_call_.wait();
}

bool Takeover::take_over_if_blocked(uint64_t call) {
  std::this_thread::sleep_for(kLongCall);
  if (call_ != call || is_runnable(caller_.load(std::memory_order_relaxed))) return false;
  const std::scoped_lock lock(mutex_);
  // The lcore has stopped meanwhile.
  if (threads_ == 0) return false;
  try {
    std::thread([this, call, lcore_id = rte_lcore_id()] {
      RTE_PER_LCORE(_lcore_id) = lcore_id;
      run_in_place_of(call);
    }).detach();
  } catch (const std::system_error&) {
    // The lcore waits, and the next sample tries again.
    return false;
  }
  ++threads_;
  return true;
}

void Takeover::run_in_place_of(uint64_t call) {
  if (uint64_t expected = call; !call_.compare_exchange_strong(expected, 0))
    return end_thread(false);
  {
    const std::scoped_lock lock(mutex_);
    resumers_.emplace(call, work_->suspend());
    ++suspended_;
    ++count_;
  }
  run_();
  end_thread(true);
}

void Takeover::end_thread(bool ran_lcore) {
  const std::scoped_lock lock(mutex_);
  if (ran_lcore) has_runner_ = false;
  --threads_;
  changed_.notify_all();
}

}  // namespace urnic::dataplane
