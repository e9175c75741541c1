#include "dataplane/lcore/lcore.h"

#include <rte_launch.h>
#include <rte_pause.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <thread>

#include "dataplane/dpdk/eal.h"
#include "dataplane/dpdk/race_notes.h"

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;

/// How long an uncrowded lcore goes on polling after its last work.
constexpr auto kLinger = 200us;

transport::Time read_clock() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace

Lcore::Lcore(unsigned index, config::PollMode mode)
    : id_(index + 1),
      mode_(mode),
      bell_(abi::checked(::eventfd(0, EFD_CLOEXEC), "cannot create an eventfd")),
      epoll_(abi::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set")) {
  wake_on(bell_.get());
}

void Lcore::start(Work work) {
  work_ = std::move(work);
  const auto entry = [](void* lcore) {
    static_cast<Lcore*>(lcore)->run();
    note_given(lcore);
    return 0;
  };
  const int result = rte_eal_remote_launch(entry, this, id_);
  if (result != 0) throw dpdk_error("cannot start an lcore", -result);
}

void Lcore::stop() {
  stopping_ = true;
  ::eventfd_write(bell_.get(), 1);
  rte_eal_wait_lcore(id_);
  note_taken(this);
}

void Lcore::wake() {
  // Pairs with the fence in sleep(): either this sees the flag, or the lcore sees the work.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (asleep_.load(std::memory_order_relaxed) && asleep_.exchange(false)) {
    ::eventfd_write(bell_.get(), 1);
  }
}

/// Edge-triggered, so that nothing need be read: every write or frame is a new edge.
void Lcore::wake_on(int fd) {
  epoll_event event{.events = EPOLLIN | EPOLLET};
  abi::checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "cannot watch a descriptor");
}

/// The mutex orders all that the two threads do. The flag only asks the lcore to let go of it.
void Lcore::pause() {
  pause_wanted_ = true;
  running_.lock();
  pause_wanted_ = false;
}

void Lcore::resume() {
  running_.unlock();
  wake();
}

void Lcore::watch(Doorbells& doorbells) {
  wake_on(doorbells.wake_fd().get());
  doorbells.page().set_crowded(crowded_);
  doorbells_.push_back(&doorbells);
}

void Lcore::unwatch(Doorbells& doorbells) {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, doorbells.wake_fd().get(), nullptr);
  std::erase(doorbells_, &doorbells);
}

void Lcore::run() {
  prefer_prompt_wakeups();
  const std::scoped_lock lock(running_);
  Time last_work{};
  while (!stopping_.load(std::memory_order_relaxed)) {
    if (pause_wanted_.load(std::memory_order_relaxed)) {
      running_.unlock();
      while (pause_wanted_) std::this_thread::yield();
      running_.lock();
    }
    const Time now = read_clock();
    if (mode_ != config::PollMode::kAlways) set_crowded(crowding_.is_crowded(now));
    const bool polls =
        mode_ == config::PollMode::kAlways || (mode_ == config::PollMode::kAuto && !crowded_);
    bool busy = false;
    for (Doorbells* doorbells : doorbells_) busy |= doorbells->answer(polls);
    if (work_.run_pass(now) || busy) {
      last_work = now;
    } else if (polls && (mode_ == config::PollMode::kAlways || now - last_work < kLinger)) {
      rte_pause();
    } else {
      sleep(now);
    }
  }
}

void Lcore::set_crowded(bool crowded) {
  if (std::exchange(crowded_, crowded) == crowded) return;
  for (Doorbells* doorbells : doorbells_) doorbells->page().set_crowded(crowded);
}

void Lcore::sleep(Time now) {
  asleep_.store(true, std::memory_order_relaxed);
  // Orders the flag before the looks at the rings, and pairs with the fence in wake().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const Time deadline = work_.next_deadline(now);
  bool quiet = true;
  for (Doorbells* doorbells : doorbells_) quiet &= doorbells->announce_sleep();
  if (quiet && deadline > now) {
    running_.unlock();
    wait_for_event(std::min<Time>(deadline - now, 1h));
    running_.lock();
  }
  asleep_.store(false, std::memory_order_relaxed);
  for (Doorbells* doorbells : doorbells_) doorbells->page().announce_waking();
}

void Lcore::wait_for_event(Time timeout) {
  std::array<epoll_event, 16> events;
  const timespec fine{timeout / 1s, (timeout % 1s).count()};
  if (has_fine_timeouts_) {
    if (::syscall(SYS_epoll_pwait2, epoll_.get(), events.data(), events.size(), &fine, nullptr,
                  0) >= 0 ||
        errno == EINTR) {
      return;
    }
    // Kernels before 5.11, and some sandboxes, have only the call that counts milliseconds.
    has_fine_timeouts_ = false;
  }
  const auto coarse = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  ::epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(coarse.count()));
}

Lcores::Lcores(const config::Settings& settings) {
  for (unsigned index = 0; index < settings.lcores; ++index) {
    lcores_.push_back(std::make_unique<Lcore>(index, settings.poll));
  }
}

Lcores::Pause::Pause(Lcores& lcores) : all_(lcores) {
  if (all_.pauses_++ != 0) return;
  for (unsigned index = 1; index < all_.size(); ++index) all_[index].pause();
}

Lcores::Pause::~Pause() {
  if (--all_.pauses_ != 0) return;
  for (unsigned index = 1; index < all_.size(); ++index) all_[index].resume();
}

}  // namespace urnic::dataplane
