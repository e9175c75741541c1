#include "provider/check/timing/held_sends.h"

#include "provider/daemon/guards.h"

namespace urnic::provider::check {
namespace {

using namespace std::chrono_literals;

constexpr auto kFirstLongestHold = 200ms;
constexpr auto kLastLongestHold = 200us;
constexpr uint32_t kMaxDelayMicroseconds = 100;
/// The thread ends after so long with no hold, since it would keep a process alive whose other
/// threads had all exited.
constexpr auto kIdleThreadLife = 500ms;

}  // namespace

void HeldSends::hold(Qp& qp, uint32_t count, const Stack* stack) {
  const std::scoped_lock lock(mutex_);
  if (const auto held = holds_.find(&qp); held != holds_.end()) {
    held->second.count = count;
    return;
  }
  const Clock::time_point now = Clock::now();
  const Clock::duration longest =
      longest_holds_.try_emplace(stack, kFirstLongestHold).first->second;
  const std::chrono::microseconds delay(random_() % kMaxDelayMicroseconds);
  holds_.emplace(&qp, Hold{count, stack, now + delay, deadlines_.emplace(now + longest, &qp)});
  unhastened_.insert(&qp);
  has_holds_ = true;
  wake_thread();
}

void HeldSends::hasten() {
  if (!has_holds_.load(std::memory_order_relaxed)) return;
  const std::scoped_lock lock(mutex_);
  while (!unhastened_.empty()) {
    Qp* const qp = unhastened_.extract(unhastened_.begin()).value();
    Hold& hold = holds_.at(qp);
    deadlines_.erase(std::exchange(hold.deadline, deadlines_.emplace(hold.earliest, qp)));
  }
  release_due(Clock::now());
  wake_thread();
}

void HeldSends::release(Qp& qp) {
  const std::scoped_lock lock(mutex_);
  end_hold(qp, true);
}

void HeldSends::discard(Qp& qp) {
  const std::scoped_lock lock(mutex_);
  end_hold(qp, false);
}

void HeldSends::explain_loss(Qp& qp, const char* verb) {
  if (const std::scoped_lock lock(mutex_); !holds_.contains(&qp)) return;
  if_possible([&] {
    report(verb, abi::MinorError(ECANCELED,
                                 "--check=timing had not yet sent the QP's last requests, and now "
                                 "never will; wait for their completions first"));
  });
}

void HeldSends::discard_all_of(const Context& context) {
  const std::scoped_lock lock(mutex_);
  for (auto next = deadlines_.begin(); next != deadlines_.end();) {
    Qp& qp = *(next++)->second;
    if (&qp.owner == &context) end_hold(qp, false);
  }
}

void HeldSends::end_hold(Qp& qp, bool reveals) {
  const auto held = holds_.extract(&qp);
  if (held.empty()) return;
  deadlines_.erase(held.mapped().deadline);
  unhastened_.erase(&qp);
  has_holds_ = !holds_.empty();
  if (reveals && qp.sends->reveal(held.mapped().count)) qp.owner.ring(qp.doorbell);
}

void HeldSends::release_due(Clock::time_point now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    Qp& qp = *deadlines_.begin()->second;
    if (unhastened_.contains(&qp)) {
      Clock::duration& longest = longest_holds_.at(holds_.at(&qp).stack);
      longest = std::max<Clock::duration>(longest / 4, kLastLongestHold);
    }
    end_hold(qp, true);
  }
}

void HeldSends::wake_thread() {
  if (deadlines_.empty()) return;
  if (is_thread_running_) {
    if (deadlines_.begin()->first >= wake_time_) return;
    wake_time_ = deadlines_.begin()->first;
    return changed_.notify_one();
  }
  if (!is_stopping_) start_thread();
  // Without a thread, nothing may stay held.
  if (!is_thread_running_) release_due(Clock::time_point::max());
}

void HeldSends::start_thread() {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  const SignalsHeld signals;
  if (thread_) ::pthread_join(*std::exchange(thread_, std::nullopt), nullptr);
  const auto run = [](void* own) -> void* {
    static_cast<HeldSends*>(own)->run_thread();
    return nullptr;
  };
  pthread_t started{};
  is_thread_running_ = ::pthread_create(&started, nullptr, run, this) == 0;
  if (is_thread_running_) thread_ = started;
}

void HeldSends::run_thread() {
  ::pthread_setname_np(::pthread_self(), "urnic-timing");
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    const bool is_idle = deadlines_.empty();
    const Clock::time_point until =
        is_idle ? Clock::now() + kIdleThreadLife : deadlines_.begin()->first;
    wake_time_ = until;
    const bool has_run_out = changed_.wait_until(lock, until) == std::cv_status::timeout;
    if (is_idle && has_run_out && deadlines_.empty()) break;
    release_due(Clock::now());
  }
  is_thread_running_ = false;
}

void HeldSends::stop_thread() {
  // A signal handler that exits may have interrupted a post or a poll.
  if (decltype(mutex_)::is_held_here()) return;
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  release_due(Clock::time_point::max());
  changed_.notify_one();
  const std::optional<pthread_t> stopped = std::exchange(thread_, std::nullopt);
  lock.unlock();
  if (stopped) ::pthread_join(*stopped, nullptr);
}

}  // namespace urnic::provider::check
