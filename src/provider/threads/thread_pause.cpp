#include "provider/threads/thread_pause.h"

#include <pthread.h>

#include <cerrno>
#include <ctime>

#include "provider/linking/dynamic_linker.h"
#include "provider/threads/signal_gate.h"
#include "provider/threads/sleepers.h"

namespace urnic::provider {
namespace {

/// How long threads that have just started or woken get to fall asleep, and how often they are
/// looked at meanwhile.
constexpr int64_t kGraceNanoseconds = 2'000'000;
constexpr timespec kGraceStep{.tv_nsec = 50'000};
/// After a grace period that did not help, there is none for this long, so that a busy process
/// loses at most 1% of its time.
constexpr int64_t kBusyNanoseconds = 100 * kGraceNanoseconds;

/// The stack that may be written: below a frame, by its callees and by nested signals, and above
/// it, by its nearest callers.
constexpr uintptr_t kStackBelow = 64 * 1024;
constexpr uintptr_t kStackAbove = 4096;

std::atomic<bool> shares_address_space;
int64_t busy_until = 0;

/// The C library's data for a thread, as offsets from the thread pointer that may wrap around: the
/// control block, errno, and the rseq area that the kernel writes whenever the thread runs.
struct ThreadPart {
  uintptr_t offset;
  size_t size;
};
std::array<ThreadPart, 3> thread_parts;

[[gnu::constructor]] void find_thread_parts() {
  const auto base = reinterpret_cast<uintptr_t>(__builtin_thread_pointer());
  const auto* block_size = static_cast<uint32_t*>(libc_symbol("_thread_db_sizeof_pthread"));
  thread_parts[0] = {::pthread_self() - base, block_size != nullptr ? *block_size : 4096};
  thread_parts[1] = {reinterpret_cast<uintptr_t>(&errno) - base, sizeof(errno)};
  if (const auto* offset = static_cast<uintptr_t*>(linker_symbol("__rseq_offset"))) {
    constexpr size_t kRseqRoom = 64;
    thread_parts[2] = {*offset, kRseqRoom};
  }
}

bool thread_may_touch(Range pages, uintptr_t frame, const void* thread_pointer) {
  return pages.overlaps({frame - std::min(frame, kStackBelow), frame + kStackAbove}) ||
         std::ranges::any_of(thread_parts, [&](const ThreadPart& part) {
           const uintptr_t start = reinterpret_cast<uintptr_t>(thread_pointer) + part.offset;
           return pages.overlaps({start, start + part.size});
         });
}

/// The child of vfork has its parent's control block, from whose thread id this clock's id is made.
bool is_borrowed_thread() {
  clockid_t clock = 0;
  return ::pthread_getcpuclockid(::pthread_self(), &clock) != 0 ||
         ~(clock >> 3) != bare_call(SYS_gettid);
}

int64_t monotonic_nanoseconds() {
  timespec now{};
  bare_call(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

/// The threads are looked at one by one, and one that still runs can signal, cancel or start
/// another. So there are two searches. The second shows that each thread has been in one wait since
/// a moment at which both gates were closed. The first keeps running threads from seeing their
/// signal handlers exchanged.
std::optional<std::span<const Sleeper>> settle_threads(const SleeperSearch& search) {
  if (!search.find_all()) return std::nullopt;
  SignalGate::close();
  const uint32_t epoch = ++PauseGate::epoch;
  const auto sleepers = search.find_all();
  const auto is_late = [&](const Sleeper& sleeper) { return sleeper.record.epoch == epoch; };
  if (sleepers && std::ranges::none_of(*sleepers, is_late) && SignalGate::is_closed())
    return sleepers;
  SignalGate::open();
  return std::nullopt;
}

}  // namespace

ThreadPause::ThreadPause() {
  // Another library's constructor may register memory before the shim's constructors have run.
  if (thread_parts[0].size == 0) find_thread_parts();
  if (shares_address_space || is_borrowed_thread()) return;
  const size_t threads = count_threads();
  is_complete_ = threads == 1 || (threads > 1 && stop_other_threads());
  // A thread may have cloned a process into this address space before it fell asleep.
  if (shares_address_space) is_complete_ = false;
  if (!is_complete_) resume_other_threads();
}

ThreadPause::~ThreadPause() { resume_other_threads(); }

bool ThreadPause::stop_other_threads() {
  const SleeperSearch search;
  holds_gates_ = true;
  PauseGate::close();
  const int64_t start = monotonic_nanoseconds();
  for (;;) {
    if (const auto sleepers = settle_threads(search)) {
      sleepers_ = sleepers->data();
      sleeper_count_ = sleepers->size();
      busy_until = 0;
      return true;
    }
    if (start < busy_until) return false;
    if (const int64_t now = monotonic_nanoseconds(); now - start > kGraceNanoseconds) {
      busy_until = now + kBusyNanoseconds;
      return false;
    }
    bare_call(SYS_nanosleep, &kGraceStep, nullptr);
  }
}

void ThreadPause::resume_other_threads() {
  if (!holds_gates_) return;
  holds_gates_ = false;
  SignalGate::open();
  PauseGate::open();
}

bool ThreadPause::is_in_use(Range pages) const {
  const auto touches = [&](const Sleeper& sleeper) {
    return thread_may_touch(pages, sleeper.stack_pointer, sleeper.record.thread_pointer) ||
           std::ranges::any_of(sleeper.record.memory,
                               [&](Range range) { return pages.overlaps(range); });
  };
  const void* own_thread = __builtin_thread_pointer();
  return thread_may_touch(pages, reinterpret_cast<uintptr_t>(__builtin_frame_address(0)),
                          own_thread) ||
         pages.overlaps(object_at(&PauseGate::closer)) || SignalGate::may_write(pages) ||
         std::ranges::any_of(std::span(sleepers_, sleeper_count_), touches);
}

void note_shared_address_space() { shares_address_space = true; }

}  // namespace urnic::provider
