#include "provider/threads/thread_pause.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>

#include <chrono>
#include <condition_variable>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <functional>
#include <map>
#include <thread>

#include "child.h"
#include "provider/bare/bare_call.h"
#include "provider/threads/wait.h"

namespace urnic::provider {
namespace {

using namespace std::chrono_literals;

/// The pausing thread cannot use the hooks.
void bare_sleep(std::chrono::nanoseconds length) {
  timespec rest{.tv_nsec = length.count()};
  while (bare_call(SYS_nanosleep, &rest, &rest) == -EINTR) {
  }
}

template <typename Condition>
bool eventually(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    bare_sleep(200us);
  }
  return true;
}

/// Runs `body` in the first pause that is complete.
void in_complete_pause(const std::function<void(const ThreadPause&)>& body) {
  EXPECT_TRUE(eventually([&] {
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &before);
    bool is_complete = false;
    {
      const ThreadPause pause;
      is_complete = pause.is_complete();
      if (is_complete) body(pause);
    }
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return is_complete;
  })) << "no pause was complete";
}

void expect_a_complete_pause() {
  in_complete_pause([](const ThreadPause&) {});
}

void expect_no_complete_pause() {
  for (int attempt = 0; attempt < 20; ++attempt) {
    EXPECT_FALSE(ThreadPause().is_complete());
    bare_sleep(1ms);
  }
}

/// An object on pages of its own, between two spare ones. It is left mapped.
template <typename Object>
Object* make_apart() {
  const size_t page = ::getpagesize();
  auto* pages =
      static_cast<char*>(::mmap(nullptr, sizeof(Object) + 2 * page, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return new (pages + page) Object{};
}

void catch_signal(int signal, void (*handler)(int), int flags = 0) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  ASSERT_EQ(::sigaction(signal, &action, nullptr), 0);
}

auto handler_of(int signal) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  return action.sa_handler;
}

std::atomic<int> signals_handled;
void count_signal(int) { ++signals_handled; }

TEST(Pause, OfALoneThreadIsCompleteAndSparesItsStackAndControlBlock) {
  const ThreadPause pause;
  EXPECT_TRUE(pause.is_complete());
  EXPECT_TRUE(pause.is_in_use(object_at(&pause)));
  EXPECT_TRUE(pause.is_in_use(object_at(&errno)));
  EXPECT_TRUE(pause.is_in_use(bytes_at(reinterpret_cast<void*>(::pthread_self()), 1)));
  EXPECT_FALSE(pause.is_in_use(object_at(make_apart<int>())));
}

/// What the waits below sleep on and write to.
struct WaitObjects {
  std::array<int, 2> pipe;
  epoll_event event;
  pollfd watched;
  fd_set set;
  timespec rest;
  siginfo_t information;
  socklen_t size;
  sockaddr_un address;
  sem_t semaphore;
  pthread_cond_t condition;
  pthread_mutex_t mutex;
  pthread_barrier_t barrier;
  int word;
};

struct WaitCase {
  std::function<void(WaitObjects&)> wait;
  bool writes_objects = true;
  /// If it is not given, a signal ends the wait.
  std::function<void(WaitObjects&)> wake;
};

std::map<std::string, WaitCase> wait_cases() {
  static const timespec kNever{.tv_sec = INT32_MAX};
  static sigset_t usr1;
  ::sigaddset(&usr1, SIGUSR1);
  static sigset_t none;
  using Objects = WaitObjects&;
  const auto signal_condition = [](Objects all) { ::pthread_cond_signal(&all.condition); };
  const auto locked = [](Objects all) {
    ::pthread_mutex_lock(&all.mutex);
    return &all.mutex;
  };
  const auto listener = [] {
    const int fd = ::socket(AF_UNIX, SOCK_STREAM, 0);
    const sockaddr unnamed{.sa_family = AF_UNIX};
    EXPECT_EQ(::bind(fd, &unnamed, sizeof(sa_family_t)), 0);
    EXPECT_EQ(::listen(fd, 1), 0);
    return fd;
  };
  // clang-format off
  return {
      {"epoll_wait", {[](Objects all) { ::epoll_wait(::epoll_create1(0), &all.event, 1, -1); }}},
      {"epoll_pwait", {[](Objects all) { ::epoll_pwait(::epoll_create1(0), &all.event, 1, -1, &none); }}},
      {"poll", {[](Objects all) { ::poll(&all.watched, 1, -1); }}},
      {"poll of nothing", {[](Objects) { ::poll(nullptr, 0, -1); }, false}},
      {"ppoll", {[](Objects all) { ::ppoll(&all.watched, 1, nullptr, &none); }}},
      {"select", {[](Objects all) { ::select(1, &all.set, nullptr, nullptr, nullptr); }}},
      {"pselect", {[](Objects all) { ::pselect(1, nullptr, nullptr, &all.set, nullptr, &none); }}},
      {"accept", {[=](Objects all) { ::accept(listener(), reinterpret_cast<sockaddr*>(&all.address), &all.size); }}},
      {"accept4", {[=](Objects) { ::accept4(listener(), nullptr, nullptr, 0); }, false}},
      {"sleep", {[](Objects) { ::sleep(1000); }, false}},
      {"usleep", {[](Objects) { ::usleep(1'000'000'000); }, false}},
      {"nanosleep", {[](Objects all) { ::nanosleep(&kNever, &all.rest); }}},
      {"clock_nanosleep", {[](Objects all) { ::clock_nanosleep(CLOCK_MONOTONIC, 0, &kNever, &all.rest); }}},
      {"pause", {[](Objects) { ::pause(); }, false}},
      {"sigsuspend", {[](Objects) { ::sigsuspend(&none); }, false}},
      {"sigwait", {[](Objects all) { ::sigwait(&usr1, &all.word); }}},
      {"sigwaitinfo", {[](Objects all) { ::sigwaitinfo(&usr1, &all.information); }}},
      {"sigtimedwait", {[](Objects all) { ::sigtimedwait(&usr1, &all.information, &kNever); }}},
      {"sem_wait", {[](Objects all) { ::sem_wait(&all.semaphore); }}},
      {"sem_timedwait", {[](Objects all) { ::sem_timedwait(&all.semaphore, &kNever); }}},
      {"sem_clockwait", {[](Objects all) { ::sem_clockwait(&all.semaphore, CLOCK_MONOTONIC, &kNever); }}},
      {"pthread_cond_wait", {[=](Objects all) { ::pthread_cond_wait(&all.condition, locked(all)); }, true, signal_condition}},
      {"pthread_cond_timedwait", {[=](Objects all) { ::pthread_cond_timedwait(&all.condition, locked(all), &kNever); }, true, signal_condition}},
      {"pthread_cond_clockwait", {[=](Objects all) { ::pthread_cond_clockwait(&all.condition, locked(all), CLOCK_MONOTONIC, &kNever); }, true, signal_condition}},
      {"pthread_barrier_wait", {[](Objects all) { ::pthread_barrier_wait(&all.barrier); }, true,
                                [](Objects all) { reinterpret_cast<decltype(&::pthread_barrier_wait)>(::dlsym(RTLD_NEXT, "pthread_barrier_wait"))(&all.barrier); }}},
      {"futex", {[](Objects all) { wait_in_syscall(SYS_futex, {reinterpret_cast<long>(&all.word), FUTEX_WAIT_PRIVATE}); }}},
      {"read", {[](Objects all) { wait_in(WaitKind::kRead, {object_at(&all.word)}, ::read, all.pipe[0], &all.word, 1); }}},
  };
  // clang-format on
}

TEST(Pause, HoldsAThreadThatWakesInAnyHookedWait) {
  for (const auto& [name, one] : wait_cases()) {
    SCOPED_TRACE(name);
    run_in_child([&, &one = one] {
      catch_signal(SIGUSR1, count_signal);
      auto& objects = *make_apart<WaitObjects>();
      ASSERT_EQ(::pipe(objects.pipe.data()), 0);
      objects.watched = {objects.pipe[0], POLLIN};
      ::sem_init(&objects.semaphore, 0, 0);
      ::pthread_barrier_init(&objects.barrier, nullptr, 2);
      std::atomic<bool> has_returned = false;
      std::atomic<int*> its_errno = nullptr;
      std::atomic<void*> its_frame = nullptr;
      std::thread thread([&] {
        its_errno = &errno;
        its_frame = __builtin_frame_address(0);
        one.wait(objects);
        has_returned = true;
      });
      in_complete_pause([&](const ThreadPause& pause) {
        EXPECT_EQ(pause.is_in_use(object_at(&objects)), one.writes_objects);
        EXPECT_TRUE(pause.is_in_use(object_at(its_errno.load())));
        EXPECT_TRUE(pause.is_in_use(bytes_at(its_frame, 1)));
        one.wake ? one.wake(objects) : void(::pthread_kill(thread.native_handle(), SIGUSR1));
        bare_sleep(10ms);
        EXPECT_FALSE(has_returned);
        EXPECT_EQ(signals_handled, 0);
      });
      if (testing::Test::HasFailure()) end_child();
      thread.join();
      EXPECT_EQ(handler_of(SIGUSR1), count_signal);
    });
  }
}

TEST(Pause, IsCompleteWhileTheMainThreadJoinsOrAfterItHasEnded) {
  std::thread(expect_a_complete_pause).join();
  run_in_child([] {
    std::thread([] {
      expect_a_complete_pause();
      end_child();
    }).detach();
    bare_call(SYS_exit, 0);
  });
}

TEST(Pause, IsIncompleteWhileAThreadRunsOrSleepsOutsideTheHooks) {
  std::atomic<bool> goes_on = true;
  std::thread running([&] {
    while (goes_on) std::this_thread::yield();
  });
  expect_no_complete_pause();
  goes_on = false;
  running.join();

  std::mutex mutex;
  mutex.lock();
  std::thread blocked([&] { const std::scoped_lock lock(mutex); });
  expect_no_complete_pause();
  mutex.unlock();
  blocked.join();
}

TEST(Pause, IsIncompleteWhileAHandlerSleepsOnTopOfAWait) {
  run_in_child([] {
    catch_signal(SIGUSR1, [](int) {
      ++signals_handled;
      const timespec length{.tv_sec = 1000};
      bare_call(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &length, nullptr);
    });
    std::thread thread([] { ::sleep(1000); });
    expect_a_complete_pause();
    ::pthread_kill(thread.native_handle(), SIGUSR1);
    EXPECT_TRUE(eventually([] { return signals_handled == 1; }));
    expect_no_complete_pause();
    end_child();
  });
}

TEST(Pause, IsIncompleteAfterAJumpOutOfAWaitUntilTheNextWait) {
  run_in_child([] {
    static sigjmp_buf target;
    catch_signal(SIGUSR1, [](int) { ::siglongjmp(target, ++signals_handled); });
    std::thread thread([] {
      // It leaves the stale record untouched, and sleeps just below it in the same system call.
      const auto sleep_unhooked = [] {
        static const timespec kLength{.tv_sec = 1000};
        [[maybe_unused]] volatile char gap[400];  // NOLINT(modernize-avoid-c-arrays)
        bare_call(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &kLength, nullptr);
      };
      if (sigsetjmp(target, 1) == 1) sleep_unhooked();
      ::sleep(1000);
    });
    expect_a_complete_pause();
    ::pthread_kill(thread.native_handle(), SIGUSR1);
    EXPECT_TRUE(eventually([] { return signals_handled == 1; }));
    expect_no_complete_pause();
    ::pthread_kill(thread.native_handle(), SIGUSR1);
    expect_a_complete_pause();
    end_child();
  });
}

TEST(Pause, IsIncompleteWhileAThreadWaitsWithARobustMutex) {
  run_in_child([] {
    std::thread([] {
      pthread_mutexattr_t robust{};
      ::pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
      pthread_mutex_t mutex;
      ::pthread_mutex_init(&mutex, &robust);
      ::pthread_mutex_lock(&mutex);
      pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
      for (;;) ::pthread_cond_wait(&condition, &mutex);
    }).detach();
    expect_no_complete_pause();
  });
}

TEST(Pause, IsIncompleteWithAnotherProcessInTheAddressSpace) {
  // NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.vfork)
  const pid_t child = ::vfork();
  if (child == 0) ::_exit(ThreadPause().is_complete() ? 1 : 0);
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);

  run_in_child([] {
    EXPECT_TRUE(ThreadPause().is_complete());
    note_shared_address_space();
    EXPECT_FALSE(ThreadPause().is_complete());
  });
}

TEST(Pause, DelaysAHandlerAndKeepsItsArgumentsAndFlags) {
  run_in_child([] {
    static auto& stack = *make_apart<std::array<char, 65536>>();
    static std::atomic<int> value;
    static std::atomic<void*> frame;
    struct sigaction action{};
    action.sa_sigaction = [](int, siginfo_t* information, void*) {
      frame = __builtin_frame_address(0);
      value = information->si_int;
    };
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESETHAND;
    ::sigaction(SIGUSR1, &action, nullptr);
    std::thread thread([] {
      const stack_t alternate{.ss_sp = stack.data(), .ss_size = stack.size()};
      ::sigaltstack(&alternate, nullptr);
      EXPECT_EQ(::pause(), -1);
      EXPECT_EQ(errno, EINTR);
      const stack_t none{.ss_flags = SS_DISABLE};
      ::sigaltstack(&none, nullptr);
    });
    in_complete_pause([&](const ThreadPause& pause) {
      EXPECT_TRUE(pause.is_in_use(object_at(&stack)));
      ::pthread_sigqueue(thread.native_handle(), SIGUSR1, {.sival_int = 7});
      bare_sleep(20ms);
      EXPECT_EQ(value, 0);
      EXPECT_TRUE(eventually([] { return handler_of(SIGUSR1) == SIG_DFL; }));
    });
    thread.join();
    EXPECT_EQ(value, 7);
    EXPECT_TRUE(object_at(&stack).overlaps(bytes_at(frame, 1)));
    EXPECT_EQ(handler_of(SIGUSR1), SIG_DFL);

    catch_signal(SIGUSR1, count_signal, SA_ONSTACK);
    std::thread(::pause).detach();
    in_complete_pause(
        [](const ThreadPause& pause) { EXPECT_FALSE(pause.is_in_use(object_at(&stack))); });
  });
}

TEST(Pause, DelaysACancellation) {
  run_in_child([] {
    static std::atomic<int> cleanups;
    const auto sleeper = [](void*) -> void* {
      const std::shared_ptr<void> cleanup(nullptr, [](void*) { ++cleanups; });
      ::pause();
      return nullptr;
    };
    // The first cancellation has the C library install its handler.
    for (const bool is_paused : {false, true}) {
      pthread_t thread{};
      ASSERT_EQ(::pthread_create(&thread, nullptr, sleeper, nullptr), 0);
      expect_a_complete_pause();
      if (!is_paused) ::pthread_cancel(thread);
      if (is_paused) {
        in_complete_pause([&](const ThreadPause&) {
          ::pthread_cancel(thread);
          bare_sleep(20ms);
          EXPECT_EQ(cleanups, 1);
        });
      }
      void* result = nullptr;
      ::pthread_join(thread, &result);
      EXPECT_EQ(result, PTHREAD_CANCELED);
    }
    EXPECT_EQ(cleanups, 2);
  });
}

TEST(Pause, TheHooksAllowAsynchronousCancellation) {
  run_in_child([] {
    for (int round = 0; round < 100; ++round) {
      static std::atomic<bool> has_started;
      has_started = false;
      const auto spin = [](void*) -> void* {
        // A barrier for one thread never sleeps, so much of the time is spent in the hook.
        pthread_barrier_t barrier;
        ::pthread_barrier_init(&barrier, nullptr, 1);
        // Through a pointer, as the declaration says that nothing unwinds it.
        int (*volatile wait)(pthread_barrier_t*) = ::pthread_barrier_wait;
        has_started = true;
        // NOLINTNEXTLINE(cert-pos47-c)
        ::pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
        for (;;) wait(&barrier);
      };
      pthread_t thread{};
      ASSERT_EQ(::pthread_create(&thread, nullptr, spin, nullptr), 0);
      ASSERT_TRUE(eventually([] { return has_started.load(); }));
      ::pthread_cancel(thread);
      ::pthread_join(thread, nullptr);
    }
  });
}

TEST(Pause, EndsInBothProcessesAfterAFork) {
  run_in_child([] {
    catch_signal(SIGUSR1, count_signal);
    std::thread(::pause).detach();
    pid_t child = -1;
    in_complete_pause([&](const ThreadPause&) { child = ::fork(); });
    EXPECT_EQ(handler_of(SIGUSR1), count_signal);
    EXPECT_EQ(::usleep(1), 0);
    expect_a_complete_pause();
    if (child == 0) return;
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
}

/// Copies a page and puts the copy in its place, slowly enough to lose any store made meanwhile.
void move_page(void* page) {
  const size_t size = ::getpagesize();
  void* copy = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memcpy(copy, page, size);
  bare_sleep(300us);
  ::mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, page);
}

TEST(Pause, LosesNoStoreOfThreadsThatKeepWakingOrOfTheirHandlers) {
  run_in_child([] {
    static auto& moving = *make_apart<std::atomic<uint64_t>>();
    static std::atomic<uint64_t> still;
    static constexpr auto kStore = [](int) {
      ++moving;
      ++still;
    };
    catch_signal(SIGALRM, kStore);
    const itimerval often{{.tv_usec = 1500}, {.tv_usec = 1500}};
    ::setitimer(ITIMER_REAL, &often, nullptr);

    std::mutex mutex;
    std::condition_variable never;
    const std::array<std::function<void()>, 4> waits{[] { ::usleep(5); },
                                                     [] { ::poll(nullptr, 0, 1); },
                                                     [&] {
                                                       std::unique_lock lock(mutex);
                                                       never.wait_for(lock, 20us);
                                                     },
                                                     [] {
                                                       std::thread([] {
                                                         ::usleep(100);
                                                         kStore(0);
                                                       }).join();
                                                     }};
    std::atomic<bool> goes_on = true;
    std::vector<std::thread> threads;
    threads.reserve(waits.size());
    for (const auto& wait : waits) {
      threads.emplace_back([&] {
        for (; goes_on; kStore(0)) wait();
      });
    }
    for (int move = 0; move < 200 && !testing::Test::HasFailure(); ++move) {
      in_complete_pause([](const ThreadPause& pause) {
        ASSERT_FALSE(pause.is_in_use(object_at(&moving)));
        move_page(&moving);
      });
      bare_sleep(100us);
    }
    goes_on = false;
    for (std::thread& thread : threads) thread.join();
    ::signal(SIGALRM, SIG_IGN);
    EXPECT_GT(still, 200);
    EXPECT_EQ(moving, still);
  });
}

}  // namespace
}  // namespace urnic::provider
