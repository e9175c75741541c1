#include "provider/datapath/giving_way.h"

#include <linux/futex.h>
#include <sched.h>

#include "provider/bare/bare_call.h"
#include "provider/datapath/spin.h"
#include "provider/tools/marks.h"
#include "provider/verbs/cq.h"

namespace urnic::provider {
namespace {

/// The kernel's struct futex_waitv and its constants, which headers before Linux 5.16 lack.
struct AwaitedFutex {
  uint64_t value;
  uint64_t address;
  uint32_t flags;
  uint32_t reserved;
};
constexpr long kFutexWaitvCall = 449;
constexpr uint32_t kFutexOf32Bits = 2;

struct PollingThread {
  Spin spin;
  /// Another thread may destroy a CQ once its poll has returned, so only the kernel reads these.
  std::array<AwaitedFutex, Spin::kMostCqsInLap> nap_words{};
};
constinit thread_local PollingThread polling_thread;

Spin::Time read_spin_clock() { return std::chrono::steady_clock::now().time_since_epoch(); }

void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/// Whether several completions wait, of which the newest has only just come.
bool is_streaming(Cq& cq, Spin::Time now) {
  constexpr uint32_t kFewestWaiting = 4;
  constexpr Spin::Time kJustNow = std::chrono::microseconds(200);
  const std::scoped_lock guard(cq.lock);
  const uint32_t waiting = cq.count_ready(cq.polled);
  if (waiting < kFewestWaiting) return false;
  const Spin::Time newest(cq.ring.entry(cq.polled + waiting - 1).timestamp);
  return std::chrono::abs(now - newest) < kJustNow;
}

AwaitedFutex announce_nap(Cq& cq) {
  const std::scoped_lock guard(cq.lock);
  abi::NapWord& word = cq.ring.record().nap_word;
  return {word.announce_nap(), reinterpret_cast<uintptr_t>(&word), kFutexOf32Bits};
}

/// A signal ends the nap. It is no cancellation point, and to a ThreadPause the thread is running.
void nap(Spin& spin, std::span<const AwaitedFutex> words) {
  // Older releases of Valgrind do not know futex_waitv, and print a warning.
  if (words.size() > 1 && tools::is_under_valgrind()) return spin.nap_on_one_cq_only();
  const Spin::Time deadline = spin.nap_deadline();
  const auto seconds = std::chrono::floor<std::chrono::seconds>(deadline);
  const timespec limit{seconds.count(), (deadline - seconds).count()};
  const long result =
      words.size() == 1
          ? bare_call(SYS_futex, words[0].address, FUTEX_WAIT_BITSET, words[0].value, &limit, 0,
                      FUTEX_BITSET_MATCH_ANY)
          : bare_call(kFutexWaitvCall, words.data(), words.size(), 0, &limit, CLOCK_MONOTONIC);
  if (result == -ETIMEDOUT) spin.note_nap_ran_out();
  if (result == -ENOSYS || result == -EPERM) spin.nap_on_one_cq_only();
}

}  // namespace

bool give_way(Cq& cq) {
  auto& [spin, nap_words] = polling_thread;
  const abi::Contention contention = cq.owner.contention();
  // A nap must cover every CQ in the thread's loop, even one whose lcore has seen no contention.
  if (contention == abi::Contention::kNone && !spin.is_announcing_nap()) {
    // The daemon may be on this core's other hardware thread.
    relax_processor();
    return false;
  }
  switch (spin.after_empty_poll(&cq, contention, read_spin_clock)) {
    case Spin::Step::kGoOn: return false;
    case Spin::Step::kYield:
      ::sched_yield();
      spin.note_yield(read_spin_clock(), [&](Spin::Time end) { return is_streaming(cq, end); });
      break;
    case Spin::Step::kAnnounceNap: nap_words[spin.lap_size() - 1] = announce_nap(cq); break;
    case Spin::Step::kNap: nap(spin, std::span(nap_words).first(spin.lap_size())); break;
  }
  return true;
}

void note_progress() { polling_thread.spin.note_progress(); }

}  // namespace urnic::provider
