#include "dataplane/lcore/lcore.h"

#include <fmt/format.h>
#include <rte_launch.h>
#include <rte_pause.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "dataplane/dpdk/eal.h"
#include "dataplane/dpdk/race_notes.h"

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;
using abi::Contention;
using config::PollMode;

/// How long an lcore goes on polling after its last work, if it polls at all.
constexpr auto kLinger = 200us;
/// The longest that a busy lcore leaves a parked doorbell unanswered. A look is a system call.
constexpr auto kParkedLookInterval = 50us;

/// DPDK's lcore 0 is the thread that started it.
unsigned dpdk_id_of(unsigned index) { return index + 1; }

}  // namespace

Lcore::Lcore(unsigned index, PollMode mode, Rcu& rcu)
    : index_(index),
      mode_(mode),
      rcu_(rcu),
      bell_(abi::checked(::eventfd(0, EFD_CLOEXEC), "cannot create an eventfd")),
      epoll_(abi::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set")) {
  wake_on(bell_.get());
}

void Lcore::start() {
  const auto entry = [](void* lcore) {
    static_cast<Lcore*>(lcore)->takeover_.run_first();
    note_given(lcore);
    return 0;
  };
  is_running_ = true;
  if (const int result = rte_eal_remote_launch(entry, this, dpdk_id_of(index_)); result != 0) {
    is_running_ = false;
    throw dpdk_error("cannot start an lcore", -result);
  }
}

void Lcore::stop() {
  if (!is_running_.exchange(false)) return;
  ::eventfd_write(bell_.get(), 1);
  rte_eal_wait_lcore(dpdk_id_of(index_));
  note_taken(this);
  takeover_.join();
}

void Lcore::wake() {
  // Pairs with the fence in sleep(): either this sees the flag, or the lcore sees the work.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (asleep_.load(std::memory_order_relaxed) && asleep_.exchange(false)) {
    ::eventfd_write(bell_.get(), 1);
  }
}

void Lcore::call(const std::function<void()>& function) {
  if (!is_running_) return function();
  const std::scoped_lock lock(callers_);
  // Release: pairs with the acquire in run_call(). The semaphore orders the way back.
  call_.store(&function, std::memory_order_release);
  wake();
  call_done_.wait();
  if (call_failure_) std::rethrow_exception(std::exchange(call_failure_, nullptr));
}

bool Lcore::run_call() {
  const std::function<void()>* function = call_.load(std::memory_order_acquire);
  if (function == nullptr) return false;
  try {
    (*function)();
  } catch (...) {
    call_failure_ = std::current_exception();
  }
  call_.store(nullptr, std::memory_order_relaxed);
  call_done_.post();
  return true;
}

/// Edge-triggered, so that nothing need be read: every write or frame is a new edge.
void Lcore::watch_descriptor(int fd, Doorbells* doorbells) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.ptr = doorbells}};
  abi::checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "cannot watch a descriptor");
}

void Lcore::unwatch_descriptor(int fd) { ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

void Lcore::watch(Doorbells& doorbells) {
  watch_descriptor(doorbells.wake_fd().get(), &doorbells);
  doorbells_.add(doorbells);
}

void Lcore::unwatch(Doorbells& doorbells) {
  unwatch_descriptor(doorbells.wake_fd().get());
  doorbells_.remove(doorbells);
}

void Lcore::take_doorbells(std::span<Doorbells* const> all, Lcore& from) {
  try {
    for (Doorbells* doorbells : all) watch_descriptor(doorbells->wake_fd().get(), doorbells);
  } catch (const abi::Error&) {
    for (const Doorbells* doorbells : all) unwatch_descriptor(doorbells->wake_fd().get());
    throw;
  }
  for (Doorbells* doorbells : all) {
    from.unwatch(*doorbells);
    doorbells_.add(*doorbells);
  }
}

void Lcore::run() {
  ::pthread_setname_np(::pthread_self(), fmt::format("lcore-{}", index_).c_str());
  prefer_prompt_wakeups();
  rcu_.go_online(index_);
  Time last_work{};
  while (is_running_.load(std::memory_order_relaxed)) {
    // The thread that comes back is in the middle of a pass, so the lcore stays online for it.
    if (takeover_.is_wanted_back()) return;
    const Time now = read_clock();
    const Contention contention =
        mode_ == PollMode::kAlways ? Contention::kNone : contention_.judge(now);
    doorbells_.announce_contention(contention);
    const bool polls = mode_ != PollMode::kNever && contention != Contention::kNap;
    const bool lingers = polls && (mode_ == PollMode::kAlways || now - last_work < kLinger);
    if (run_pass(now, polls)) {
      last_work = now;
    } else if (lingers && contention == Contention::kYield) {
      yield();
    } else if (reply_watch_.goes_on(now) || lingers) {
      rte_pause();
    } else {
      sleep(now);
    }
  }
  rcu_.go_offline(index_);
}

bool Lcore::run_pass(Time now, bool goes_on_polling) {
  if (doorbells_.has_parked() && now >= next_look_at_parked_) {
    next_look_at_parked_ = now + kParkedLookInterval;
    wait_for_events({});
  }
  bool busy = doorbells_.answer(now, goes_on_polling);
  if (busy) reply_watch_.note_post();
  for (Task* task : tasks_) busy |= task->poll(now);
  // After the tasks, so that a call finds their clocks set and their bursts settled.
  busy |= run_call();
  if (doorbells_.end_naps() && mode_ != PollMode::kNever) reply_watch_.note_nap_ended(read_clock());
  rcu_.end_pass(index_);
  return busy;
}

void Lcore::yield() {
  // It may be away for a time slice, and no control work should wait for that.
  rcu_.go_offline(index_);
  contention_.yield();
  rcu_.go_online(index_);
}

void Lcore::sleep(Time now) {
  prefer_prompt_wakeups();
  asleep_.store(true, std::memory_order_relaxed);
  // Orders the flag before the looks at the rings, and pairs with the fence in wake().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  Time deadline = transport::kNever;
  for (const Task* task : tasks_) deadline = std::min(deadline, task->next_deadline(now));
  const bool is_wanted =
      call_.load(std::memory_order_relaxed) != nullptr || takeover_.is_wanted_back();
  if (doorbells_.announce_sleep() && !is_wanted && deadline > now) {
    rcu_.go_offline(index_);
    wait_for_events(std::min<Time>(deadline - now, 1h));
    rcu_.go_online(index_);
    next_look_at_parked_ = read_clock() + kParkedLookInterval;
  }
  asleep_.store(false, std::memory_order_relaxed);
  doorbells_.announce_waking();
}

void Lcore::wait_for_events(Time timeout) {
  std::array<epoll_event, 64> events;
  long count = -1;
  if (has_fine_timeouts_) {
    const timespec fine{timeout / 1s, (timeout % 1s).count()};
    count =
        ::syscall(SYS_epoll_pwait2, epoll_.get(), events.data(), events.size(), &fine, nullptr, 0);
    // Kernels before 5.11, and some sandboxes, have only the call that counts milliseconds.
    has_fine_timeouts_ = count >= 0 || errno == EINTR;
  }
  if (!has_fine_timeouts_) {
    const auto coarse = std::chrono::ceil<std::chrono::milliseconds>(timeout);
    count =
        ::epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(coarse.count()));
  }
  for (const epoll_event& event : std::span(events).first(std::max(count, 0L))) {
    if (event.data.ptr != nullptr) doorbells_.unpark(*static_cast<Doorbells*>(event.data.ptr));
  }
}

Lcores::Lcores(const config::Settings& settings) : rcu_(settings.lcores), loads_(settings.lcores) {
  for (unsigned index = 0; index < settings.lcores; ++index) {
    lcores_.push_back(std::make_unique<Lcore>(index, settings.poll, rcu_));
  }
}

uint64_t Lcores::takeovers() const {
  uint64_t sum = 0;
  for (const auto& lcore : lcores_) sum += lcore->takeover().count();
  return sum;
}

bool Lcores::has_suspended_work() const {
  return std::ranges::any_of(
      lcores_, [](const auto& lcore) { return lcore->takeover().has_suspended_work(); });
}

void Lcores::call_each(const std::function<void(unsigned)>& function) {
  for (const auto& lcore : lcores_) lcore->call([&] { function(lcore->index()); });
}

}  // namespace urnic::dataplane
