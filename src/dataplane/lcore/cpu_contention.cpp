#include "dataplane/lcore/cpu_contention.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <charconv>
#include <optional>
#include <string_view>
#include <utility>

#include "dataplane/lcore/task.h"

namespace urnic::dataplane {
namespace {

constexpr auto kLookInterval = std::chrono::microseconds(500);
/// One look that finds contention outweighs this many others, as wrongly polling costs far more
/// than sleeping.
constexpr int kPressureOfOneLook = 8;
constexpr uint64_t kShortestSliceNs = 100'000;
constexpr uint64_t kDefaultSlice = 0;
constexpr unsigned long kTimerSlackNs = 5'000;

unsigned allowed_cpus() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

/// For the calling thread. It costs nothing if the thread has that slice already.
void set_time_slice(uint64_t nanoseconds) {
  // The kernel's struct sched_attr, which glibc does not declare.
  struct Attributes {
    uint32_t size;
    uint32_t policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns;
    uint64_t deadline_ns;
    uint64_t period_ns;
  };
  static thread_local std::optional<uint64_t> current;
  if (std::exchange(current, nanoseconds) == nanoseconds) return;
  Attributes attributes{};
  // Kernels before 6.12 accept this and ignore it.
  if (::syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) == 0 &&
      attributes.policy == SCHED_OTHER) {
    attributes.runtime_ns = nanoseconds;
    ::syscall(SYS_sched_setattr, 0, &attributes, 0);
  }
}

}  // namespace

CpuContention::CpuContention()
    : loadavg_(::open("/proc/loadavg", O_RDONLY | O_CLOEXEC)), cpus_(allowed_cpus()) {}

abi::Contention CpuContention::judge(transport::Time now) {
  if (now >= next_look_) {
    next_look_ = now + kLookInterval;
    pressure_ = has_too_many_runnable() ? kPressureOfOneLook : std::max(pressure_ - 1, 0);
  }
  const bool may_yield = !yield_ban_.is_in_force(now);
  if (pressure_ == 0) return abi::Contention::kNone;
  return may_yield ? abi::Contention::kYield : abi::Contention::kNap;
}

void CpuContention::yield() {
  // A yield puts a thread back by its own slice. With a short one, the lcore would get the core
  // many times for each turn of the other threads.
  set_time_slice(kDefaultSlice);
  const Time start = read_clock();
  ::sched_yield();
  yield_ban_.note_yield(read_clock() - start);
}

/// The count is of the whole machine, so inside a CPU set this errs towards sleeping.
bool CpuContention::has_too_many_runnable() const {
  // The file reads "0.20 0.18 0.12 3/80 11206", and 3 threads, this one among them, are runnable.
  std::array<char, 128> buffer{};
  const ssize_t size = ::pread(loadavg_.get(), buffer.data(), buffer.size(), 0);
  const std::string_view text(buffer.data(), std::max<ssize_t>(size, 0));
  const std::string_view head = text.substr(0, text.find('/'));
  const std::string_view field = head.substr(head.rfind(' ') + 1);
  unsigned runnable = cpus_ + 1;
  std::from_chars(field.begin(), field.end(), runnable);
  return runnable > cpus_ || cpus_ == 1;
}

void prefer_prompt_wakeups() {
  static thread_local bool has_small_slack = false;
  if (!std::exchange(has_small_slack, true)) ::prctl(PR_SET_TIMERSLACK, kTimerSlackNs);
  set_time_slice(kShortestSliceNs);
}

}  // namespace urnic::dataplane
