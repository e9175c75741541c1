#include "dataplane/control/control_thread.h"

#include <sys/eventfd.h>

#include "dataplane/lcore/cpu_contention.h"

namespace urnic::dataplane {

ControlThread::ControlThread()
    : bell_(abi::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")) {}

void ControlThread::start(Work work) {
  thread_ = std::jthread(
      [this, work = std::move(work)](const std::stop_token& stop) { run(stop, work); });
}

void ControlThread::stop() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  ::eventfd_write(bell_.get(), 1);
  thread_.join();
}

void ControlThread::wake() {
  if (!is_woken_.exchange(true)) ::eventfd_write(bell_.get(), 1);
}

void ControlThread::lock() {
  const std::scoped_lock place(queue_);
  mutex_.lock();
}

ControlThread::Lock::Lock(ControlThread& control) : control_(control) {
  control_.lock();
  std::unique_lock held(control_.mutex_, std::adopt_lock);
  control_.clock_.advance(read_clock());
  held.release();
}

ControlThread::Lock::~Lock() {
  const bool has_earlier_timer = control_.clock_.next_deadline() < control_.next_run_;
  control_.mutex_.unlock();
  if (has_earlier_timer) control_.wake();
}

void ControlThread::run(const std::stop_token& stop, const Work& work) {
  using namespace std::chrono_literals;
  ::pthread_setname_np(::pthread_self(), "control");
  prefer_prompt_wakeups();
  std::vector<pollfd> watched;
  while (!stop.stop_requested()) {
    watched = {{bell_.get(), POLLIN}};
    // Acquires what was left before the last wake(). A later one rings the bell again.
    std::ignore = is_woken_.exchange(false);
    const Time deadline = call([&] {
      const Time next_work = work(clock_.now(), watched);
      return next_run_ = std::min(next_work, clock_.next_deadline());
    });
    const Time wait = std::clamp<Time>(deadline - read_clock(), {}, 1h);
    const timespec timeout{wait / 1s, (wait % 1s).count()};
    ::ppoll(watched.data(), watched.size(), &timeout, nullptr);
    if (eventfd_t unused = 0; watched.front().revents != 0) ::eventfd_read(bell_.get(), &unused);
  }
}

}  // namespace urnic::dataplane
