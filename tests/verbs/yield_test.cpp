// A poll on a crowded machine, where the shim gives up the CPU if the CQ is empty.

#include <sys/syscall.h>

#include <functional>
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
  void TearDown() override { meanwhile = nullptr; }

  /// Has a message arrive while `poll` is away, and tells whether that same call found it.
  bool finds_what_came_meanwhile(const Connection& connection, const auto& poll) {
    post_receive(connection.responder.get(), {});
    bool found = false;
    EXPECT_TRUE(eventually([&] {
      // The daemon notices the crowd only while it has work.
      must(connection.run(Request(IBV_WR_RDMA_WRITE)));
      meanwhile = [&] { EXPECT_EQ(connection.run(send()), IBV_WC_SUCCESS); };
      found = poll();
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

}  // namespace
}  // namespace urnic::verbs
