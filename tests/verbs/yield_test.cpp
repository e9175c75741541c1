// A poll on a crowded machine, where the shim gives up the CPU if the CQ is empty.

#include <sys/resource.h>
#include <sys/syscall.h>

#include <functional>
#include <future>
#include <thread>
#include <utility>

#include "verbs/fixture.h"

namespace {

/// What happens while this thread is next away.
thread_local std::function<void()> meanwhile;

}  // namespace

/// The shim finds this before the C library's.
extern "C" int sched_yield() noexcept {
  if (meanwhile) std::exchange(meanwhile, nullptr)();
  return static_cast<int>(::syscall(SYS_sched_yield));
}

namespace urnic::verbs {
namespace {

struct Crowded : TwoDevices {
  void SetUp() override {
    for (unsigned i = 0; i <= std::thread::hardware_concurrency(); ++i) {
      rivals.emplace_back([](const std::stop_token& stop) {
        while (!stop.stop_requested()) continue;
      });
    }
  }

  /// Repeats `attempt` until it returns true, each time in a thread that has yet to yield.
  static bool eventually_in_new_thread(const Connection& connection, const auto& attempt) {
    return eventually([&] {
      // The daemon notices the crowd only while it has work.
      must(connection.run(Request(IBV_WR_RDMA_WRITE)));
      return std::async(std::launch::async, attempt).get();
    });
  }

  /// Whether the thread sleeps while it repeats `step`. Its first yield loses a time slice.
  static bool sleeps_in(const auto& step) {
    const auto sleeps = [] {
      rusage usage{};
      ::getrusage(RUSAGE_THREAD, &usage);
      return usage.ru_nvcsw;
    };
    long before = sleeps();
    meanwhile = [&] {
      std::this_thread::sleep_for(5ms);
      before = sleeps();
    };
    for (int i = 0; i < 200; ++i) step();
    return !std::exchange(meanwhile, nullptr) && sleeps() != before;
  }

  static void poll_in_vain(const Owned<ibv_cq>& cq) {
    ibv_wc completion;
    errno = EDOM;
    if (ibv_poll_cq(cq.get(), 1, &completion) != 0 || errno != EDOM) ADD_FAILURE();
  }

  /// Has a message arrive while `poll` is away, and tells whether that same call found it.
  bool finds_what_came_meanwhile(const Connection& connection, const auto& poll) {
    post_receive(connection.responder.get(), {});
    bool found = false;
    EXPECT_TRUE(eventually_in_new_thread(connection, [&] {
      meanwhile = [&] { EXPECT_EQ(connection.run(send()), IBV_WC_SUCCESS); };
      for (int i = 0; i < 100 && meanwhile; ++i) found = poll();
      return !std::exchange(meanwhile, nullptr);
    })) << "no poll yielded";
    return found;
  }

  std::vector<std::jthread> rivals;
};

// libfabric's rxm reads its CM events after an empty poll, and flushes all it has not polled if the
// peer has gone.
TEST_F(Crowded, APollFindsWhatCameWhileItYielded) {
  const Connection connection(local, remote);
  EXPECT_TRUE(finds_what_came_meanwhile(connection, [&] {
    ibv_wc completion{};
    return ibv_poll_cq(connection.responder_cq.get(), 1, &completion) == 1;
  }));
}

TEST_F(Crowded, AnExtendedPollFindsWhatCameWhileItYielded) {
  ibv_cq_init_attr_ex attributes{.cqe = 8};
  ibv_cq_ex* cq = ibv_create_cq_ex(remote.context.get(), &attributes);
  const Connection connection(local, remote, own(ibv_cq_ex_to_cq(cq)));
  EXPECT_TRUE(finds_what_came_meanwhile(connection, [&] {
    ibv_poll_cq_attr none{};
    if (ibv_start_poll(cq, &none) != 0) return false;
    ibv_end_poll(cq);
    return true;
  }));
}

TEST_F(Crowded, AThreadThatSpinsOnOneCqNaps) {
  const Connection connection(local, remote);
  EXPECT_TRUE(eventually_in_new_thread(
      connection, [&] { return sleeps_in([&] { poll_in_vain(connection.responder_cq); }); }));
}

TEST_F(Crowded, AThreadThatSpinsOnTwoContextsNaps) {
  constexpr long kFutexWaitv = 449;
  if (::syscall(kFutexWaitv, 0, 0, 0, 0, 0) != 0 && errno != EINVAL)
    GTEST_SKIP() << "the kernel cannot wait on several futexes";
  const Connection connection(local, remote);
  EXPECT_TRUE(eventually_in_new_thread(connection, [&] {
    return sleeps_in([&] {
      poll_in_vain(connection.requester_cq);
      poll_in_vain(connection.responder_cq);
    });
  }));
}

TEST_F(Crowded, AThreadThatWorksBetweenPollsStaysAwake) {
  const Connection connection(local, remote);
  const auto work_and_poll = [&] {
    const auto end = std::chrono::steady_clock::now() + 10us;
    while (std::chrono::steady_clock::now() < end) continue;
    poll_in_vain(connection.responder_cq);
  };
  for (int attempt = 0; attempt < 10; ++attempt) {
    eventually_in_new_thread(connection, [&] {
      EXPECT_FALSE(sleeps_in(work_and_poll));
      return true;
    });
  }
}

}  // namespace
}  // namespace urnic::verbs
