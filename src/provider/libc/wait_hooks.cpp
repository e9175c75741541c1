// The C library's calls in which an idle thread sleeps. Each hook only tells a ThreadPause what the
// call may touch, and holds the thread back if it wakes during one.

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <csignal>

#include "provider/libc/hook.h"
#include "provider/threads/signal_gate.h"
#include "provider/threads/wait.h"

namespace urnic::provider {
namespace {

Range events_at(epoll_event* events, int count) {
  return bytes_at(events, std::max(count, 0) * sizeof(epoll_event));
}

Range poll_list_at(pollfd* list, nfds_t count) { return bytes_at(list, count * sizeof(pollfd)); }

Range socket_address_at(void* address) { return bytes_at(address, sizeof(sockaddr_storage)); }

/// The joiner sleeps on a futex in the thread's control block.
Range control_block_of(pthread_t thread) {
  constexpr size_t kFutexWithin = 1024;
  return bytes_at(reinterpret_cast<void*>(thread), kFutexWithin);
}

/// A thread that locks a robust or priority-protected mutex also writes to other mutexes or to the
/// heap, so it cannot be paused.
WaitKind kind_of_wait_with(const pthread_mutex_t* mutex) {
  constexpr int kRobust = 16;
  constexpr int kPriorityProtected = 64;
  const int kind = __atomic_load_n(&mutex->__data.__kind, __ATOMIC_RELAXED);
  return (kind & (kRobust | kPriorityProtected)) == 0 ? WaitKind::kFutex : WaitKind::kNone;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): some arguments are types and parameter lists.

#define URNIC_UNWRAP(...) __VA_ARGS__

/// The last arguments are the memory of the wait.
#define URNIC_WAIT_HOOK(Result, name, parameters, arguments, kind, ...)         \
  URNIC_HOOK(Result, name, parameters) {                                        \
    return wait_in(kind, {__VA_ARGS__}, next_##name(), URNIC_UNWRAP arguments); \
  }

// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
URNIC_WAIT_HOOK(int, epoll_wait, (int fd, epoll_event* events, int count, int limit), (fd, events, count, limit), WaitKind::kEpoll, events_at(events, count))
URNIC_WAIT_HOOK(int, epoll_pwait, (int fd, epoll_event* events, int count, int limit, void* mask), (fd, events, count, limit, mask), WaitKind::kEpoll, events_at(events, count))
URNIC_WAIT_HOOK(int, epoll_pwait2, (int fd, epoll_event* events, int count, timespec* limit, void* mask), (fd, events, count, limit, mask), WaitKind::kEpoll, events_at(events, count))
URNIC_WAIT_HOOK(int, poll, (pollfd* list, nfds_t count, int limit), (list, count, limit), WaitKind::kPoll, poll_list_at(list, count))
URNIC_WAIT_HOOK(int, __poll_chk, (pollfd* list, nfds_t count, int limit, size_t room), (list, count, limit, room), WaitKind::kPoll, poll_list_at(list, count))
URNIC_WAIT_HOOK(int, ppoll, (pollfd* list, nfds_t count, timespec* limit, void* mask), (list, count, limit, mask), WaitKind::kPoll, poll_list_at(list, count))
URNIC_WAIT_HOOK(int, __ppoll_chk, (pollfd* list, nfds_t count, timespec* limit, void* mask, size_t room), (list, count, limit, mask, room), WaitKind::kPoll, poll_list_at(list, count))
URNIC_WAIT_HOOK(int, select, (int count, void* in, void* out, void* other, timeval* limit), (count, in, out, other, limit), WaitKind::kSelect, descriptor_set_at(in, count), descriptor_set_at(out, count), descriptor_set_at(other, count), object_at(limit))
URNIC_WAIT_HOOK(int, pselect, (int count, void* in, void* out, void* other, timespec* limit, void* mask), (count, in, out, other, limit, mask), WaitKind::kSelect, descriptor_set_at(in, count), descriptor_set_at(out, count), descriptor_set_at(other, count))
URNIC_WAIT_HOOK(int, accept, (int fd, void* from, socklen_t* size), (fd, from, size), WaitKind::kAccept, socket_address_at(from), object_at(size))
URNIC_WAIT_HOOK(int, accept4, (int fd, void* from, socklen_t* size, int flags), (fd, from, size, flags), WaitKind::kAccept, socket_address_at(from), object_at(size))

URNIC_WAIT_HOOK(unsigned, sleep, (unsigned seconds), (seconds), WaitKind::kSleep, Range{})
URNIC_WAIT_HOOK(int, usleep, (useconds_t microseconds), (microseconds), WaitKind::kSleep, Range{})
URNIC_WAIT_HOOK(int, nanosleep, (timespec* length, timespec* rest), (length, rest), WaitKind::kSleep, object_at(rest))
URNIC_WAIT_HOOK(int, clock_nanosleep, (clockid_t clock, int flags, timespec* length, timespec* rest), (clock, flags, length, rest), WaitKind::kSleep, object_at(rest))
URNIC_WAIT_HOOK(int, thrd_sleep, (timespec* length, timespec* rest), (length, rest), WaitKind::kSleep, object_at(rest))

URNIC_WAIT_HOOK(int, sigsuspend, (void* mask), (mask), WaitKind::kSignal, Range{})
URNIC_WAIT_HOOK(int, sigwait, (void* set, int* signal), (set, signal), WaitKind::kSignal, object_at(signal))
URNIC_WAIT_HOOK(int, sigwaitinfo, (void* set, siginfo_t* found), (set, found), WaitKind::kSignal, object_at(found))
URNIC_WAIT_HOOK(int, sigtimedwait, (void* set, siginfo_t* found, timespec* limit), (set, found, limit), WaitKind::kSignal, object_at(found))
URNIC_WAIT_HOOK(pid_t, waitpid, (pid_t child, int* status, int options), (child, status, options), WaitKind::kChild, object_at(status))

URNIC_WAIT_HOOK(int, pthread_join, (pthread_t thread, void** result), (thread, result), WaitKind::kFutex, control_block_of(thread), object_at(result))
URNIC_WAIT_HOOK(int, pthread_barrier_wait, (pthread_barrier_t* barrier), (barrier), WaitKind::kFutex, object_at(barrier))
URNIC_WAIT_HOOK(int, pthread_cond_clockwait, (pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock, timespec* limit), (condition, mutex, clock, limit), kind_of_wait_with(mutex), object_at(condition), object_at(mutex))
URNIC_WAIT_HOOK(int, sem_wait, (sem_t* semaphore), (semaphore), WaitKind::kFutex, object_at(semaphore))
URNIC_WAIT_HOOK(int, sem_timedwait, (sem_t* semaphore, timespec* limit), (semaphore, limit), WaitKind::kFutex, object_at(semaphore))
URNIC_WAIT_HOOK(int, sem_clockwait, (sem_t* semaphore, clockid_t clock, timespec* limit), (semaphore, clock, limit), WaitKind::kFutex, object_at(semaphore))
// clang-format on

URNIC_HOOK(int, pause, ()) { return wait_in(WaitKind::kSignal, {}, next_pause()); }

// TSan calls this before instrumented code can run. Its own thread makes every pause incomplete, so
// a shim that is built with it has no use for the hook.
#ifndef __SANITIZE_THREAD__
URNIC_HOOK(int, sigaltstack, (const stack_t* stack, stack_t* old)) {
  const SignalStackChange change;
  return next_sigaltstack()(stack, old);
}
#endif

// On x86-64 the C library also has these two for an older pthread_cond_t. The hooks take the
// version of the newer, so that callers of the older pass them by.
#ifdef __x86_64__
#define URNIC_CONDITION_VERSION "GLIBC_2.3.2"
#else
#define URNIC_CONDITION_VERSION "GLIBC_2.17"
#endif

namespace {

/// dlvsym() would pass over a sanitizer's definition, which has no version. But before glibc 2.36,
/// dlsym() finds the older function.
template <typename Function>
Function* next_condition_wait(std::atomic<void*>& cache, const char* name) {
  void* function = cache.load(std::memory_order_relaxed);
  if (function == nullptr) {
    function = ::dlsym(RTLD_NEXT, name);
#ifdef __x86_64__
    if (function == ::dlvsym(RTLD_NEXT, name, "GLIBC_2.2.5"))
      function = ::dlvsym(RTLD_NEXT, name, URNIC_CONDITION_VERSION);
#endif
    cache.store(function, std::memory_order_relaxed);
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parameter lists.
#define URNIC_CONDITION_HOOK(name, parameters, arguments)                              \
  static auto* next_##name() {                                                         \
    static std::atomic<void*> cache;                                                   \
    return next_condition_wait<int parameters>(cache, #name);                          \
  }                                                                                    \
  [[gnu::constructor]] static void look_up_##name() {                                  \
    if (next_##name() == nullptr) ::dlerror();                                         \
  }                                                                                    \
  extern "C" int hook_##name parameters {                                              \
    return wait_in(kind_of_wait_with(mutex), {object_at(condition), object_at(mutex)}, \
                   next_##name(), URNIC_UNWRAP arguments);                             \
  }                                                                                    \
  __asm__(".symver hook_" #name ", " #name "@@" URNIC_CONDITION_VERSION ", remove");
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
URNIC_CONDITION_HOOK(pthread_cond_wait, (pthread_cond_t* condition, pthread_mutex_t* mutex), (condition, mutex))
URNIC_CONDITION_HOOK(pthread_cond_timedwait, (pthread_cond_t* condition, pthread_mutex_t* mutex, timespec* limit), (condition, mutex, limit))
// clang-format on

}  // namespace urnic::provider
