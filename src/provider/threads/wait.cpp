#include "provider/threads/wait.h"

#include <linux/futex.h>
#include <poll.h>

#include <cerrno>
#include <climits>
#include <csignal>
#include <ctime>

#include "provider/bare/bare_call.h"
#include "provider/threads/signal_gate.h"

namespace urnic::provider {
namespace {

/// Not inlined, so that the frame of a wait has no destructor.
[[gnu::noinline]] long change_signal_stack(long stack, long old) {
  const SignalStackChange change;
  return plain_syscall(SYS_sigaltstack, stack, old, 0, 0, 0, 0);
}

}  // namespace

WaitKind wait_kind_of(long system_call) {
  switch (system_call) {
#ifdef __x86_64__
    case SYS_epoll_wait: return WaitKind::kEpoll;
    case SYS_pause: return WaitKind::kSignal;
    case SYS_poll: return WaitKind::kPoll;
    case SYS_select: return WaitKind::kSelect;
#endif
    case SYS_accept:
    case SYS_accept4: return WaitKind::kAccept;
    case SYS_wait4: return WaitKind::kChild;
    case SYS_epoll_pwait:
    case SYS_epoll_pwait2: return WaitKind::kEpoll;
    case SYS_futex: return WaitKind::kFutex;
    case SYS_ppoll: return WaitKind::kPoll;
    case SYS_read: return WaitKind::kRead;
    case SYS_recvfrom:
    case SYS_recvmsg: return WaitKind::kReceive;
    case SYS_pselect6: return WaitKind::kSelect;
    case SYS_rt_sigsuspend:
    case SYS_rt_sigtimedwait: return WaitKind::kSignal;
    case SYS_clock_nanosleep:
    case SYS_nanosleep: return WaitKind::kSleep;
    default: return WaitKind::kNone;
  }
}

/// A thread that /proc later shows asleep sees this store on waking, through the scheduler's locks.
void PauseGate::close() { closer = bare_call(SYS_getpid); }

void PauseGate::open() {
  closer = 0;
  bare_call(SYS_futex, &closer, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void PauseGate::wait_until_open() {
  const auto process = static_cast<uint32_t>(bare_call(SYS_getpid));
  while (closer.load(std::memory_order_relaxed) == process)
    bare_call(SYS_futex, &closer, FUTEX_WAIT_PRIVATE, process, nullptr);
}

long plain_syscall(long number, long first, long second, long third, long fourth, long fifth,
                   long sixth) {
  constexpr long kLastError = 4095;
  const long result = bare_call(number, first, second, third, fourth, fifth, sixth);
  if (result >= 0 || result < -kLastError) return result;
  errno = static_cast<int>(-result);
  return -1;
}

long wait_in_syscall(long number, const std::array<long, 6>& arguments) {
  const auto [first, second, third, fourth, fifth, sixth] = arguments;
  const auto at = [](long address, size_t size) {
    return bytes_at(reinterpret_cast<void*>(address), size);
  };
  const int operation = static_cast<int>(second) & FUTEX_CMD_MASK;
  WaitMemory memory{};
  if (number == SYS_futex && (operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET)) {
    memory = {at(first, sizeof(uint32_t)), at(fourth, sizeof(timespec))};
  } else if (number == SYS_ppoll) {
    memory = {at(first, static_cast<unsigned>(second) * sizeof(pollfd)),
              at(third, sizeof(timespec))};
  } else if (number == SYS_sigaltstack) {
    return change_signal_stack(first, second);
  } else {
    return plain_syscall(number, first, second, third, fourth, fifth, sixth);
  }
  return wait_in(wait_kind_of(number), memory, plain_syscall, number, first, second, third, fourth,
                 fifth, sixth);
}

}  // namespace urnic::provider
