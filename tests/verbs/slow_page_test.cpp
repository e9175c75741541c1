// A page that is slow to fault delays only the traffic of its own context.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <future>
#include <list>

#include "own_daemon.h"
#include "pages.h"
#include "raw_commands.h"

namespace urnic::verbs {
namespace {

/// An on-demand region whose pages come only when the test supplies them.
class SlowRegion {
 public:
  explicit SlowRegion(const Device& device)
      : mr(device.region(pages.data(), Pages::kUsualSize, kFullAccess | IBV_ACCESS_ON_DEMAND)),
        faults_(static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK))) {
    uffdio_api api{.api = UFFD_API};
    uffdio_register range{.range = {address(), Pages::kUsualSize},
                          .mode = UFFDIO_REGISTER_MODE_MISSING};
    if (::ioctl(faults_.get(), UFFDIO_API, &api) != 0 ||
        ::ioctl(faults_.get(), UFFDIO_REGISTER, &range) != 0) {
      must(errno);
    }
  }

  [[nodiscard]] uint64_t address() const { return address_of(pages.data()); }
  [[nodiscard]] bool is_waited_for() const { return is_readable(faults_.get()); }
  /// The pages then fault in as zeros.
  void supply() { faults_ = abi::Fd(); }

  Pages pages;
  Owned<ibv_mr> mr;

 private:
  abi::Fd faults_;
};

/// A context on each device, and a connection between them.
struct ContextPair {
  Device local{device_name(0)};
  Device remote{device_name(1)};
  Buffer source = local.buffer(random_bytes(Pages::kUsualSize));
  Buffer target = remote.buffer(Bytes(Pages::kUsualSize));
  Connection connection{local, remote};
};

struct SlowPage : testing::Test {
  void SetUp() override {
    if (!abi::Fd(static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC)))) {
      GTEST_SKIP() << "it takes a userfaultfd for the kernel's faults, which needs root";
    }
  }

  /// The others make, use and destroy objects, with enough QPs to meet every lcore.
  static void expect_others_to_go_on() {
    const ContextPair others;
    std::list<Connection> connections;
    for (int i = 0; i < 3; ++i) {
      const Connection& connection = connections.emplace_back(others.local, others.remote);
      EXPECT_EQ(connection.run(write(others.source.sge()).at(others.target)), IBV_WC_SUCCESS);
      EXPECT_EQ(connection.run(Request(IBV_WR_ATOMIC_FETCH_AND_ADD, {others.source.sge(0, 8)})
                                   .atomic(others.target, 0)),
                IBV_WC_SUCCESS);
    }
    EXPECT_FALSE(ask_json({{"command", "qp.list"}}).at("items").empty());
  }
};

TEST_F(SlowPage, AsATargetKeepsItsMessagesWholeAndInOrder) {
  const ContextPair slow;
  SlowRegion region(slow.remote);
  ibv_qp* qp = slow.connection.requester.get();
  post_receive(slow.connection.responder.get());
  must(write(slow.source.sge()).at(region.address(), region.mr->rkey).post(qp));
  ASSERT_TRUE(region.is_waited_for());
  must(send().post(qp));

  expect_others_to_go_on();
  EXPECT_TRUE(stays_empty(slow.connection.requester_cq.get()));
  EXPECT_TRUE(stays_empty(slow.connection.responder_cq.get()));
  region.supply();
  next_success(slow.connection.responder_cq.get());
  EXPECT_EQ(region.pages.bytes(), slow.source.bytes);
  for (int i = 0; i < 2; ++i) next_success(slow.connection.requester_cq.get());
  EXPECT_GT(
      ask_json({{"command", "stats"}, {"device", "urnic1"}}).at(0).at("counters").at("dma_stalls"),
      0);
}

TEST_F(SlowPage, LeavesNoPacketBehindItThatStillReadsItsSendersBuffer) {
  constexpr uint32_t kBytes = 8 * 4096;
  const ContextPair slow;
  SlowRegion region(slow.remote);
  const Pages source(kBytes);
  const Pages target(kBytes);
  const Bytes message = random_bytes(kBytes);
  std::ranges::copy(message, source.data());
  const auto source_mr = slow.local.region(source.data(), kBytes);
  const auto target_mr = slow.remote.region(target.data(), kBytes);

  // The two leave in one burst, and the atomic waits while the WRITE's payload is still lent.
  ibv_sge whole = sge_of(source_mr);
  Request behind = write(whole).at(address_of(target.data()), target_mr->rkey);
  behind.wr.sg_list = &whole;
  behind.wr.num_sge = 1;
  Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {slow.source.sge(0, 8)});
  add.wr.wr.atomic = {region.address(), 1, 0, region.mr->rkey};
  add.wr.next = &behind.wr;
  must(add.post(slow.connection.requester.get()));
  ASSERT_TRUE(region.is_waited_for());

  // The flush gives the buffer back.
  move_to(slow.connection.requester.get(), IBV_QPS_ERR);
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(next_completion(slow.connection.requester_cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  }
  std::fill_n(source.data(), kBytes, 0xee);
  region.supply();
  EXPECT_TRUE(eventually([&] { return target.bytes() == message; }));
}

TEST_F(SlowPage, InSeveralContextsAndInEveryRoleDelaysOnlyThose) {
  struct Slow : ContextPair {
    SlowRegion near{local};
    SlowRegion far{remote};
  };
  std::array<Slow, 4> slow;
  must(write(sge_of(slow[0].near.mr)).at(slow[0].target).post(slow[0].connection.requester.get()));
  must(read(sge_of(slow[1].near.mr)).at(slow[1].target).post(slow[1].connection.requester.get()));
  must(read(slow[2].source.sge())
           .at(slow[2].far.address(), slow[2].far.mr->rkey)
           .post(slow[2].connection.requester.get()));
  Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {slow[3].source.sge(0, 8)});
  add.wr.wr.atomic = {slow[3].far.address(), 7, 0, slow[3].far.mr->rkey};
  must(add.post(slow[3].connection.requester.get()));
  const std::array waited_for{&slow[0].near, &slow[1].near, &slow[2].far, &slow[3].far};
  for (const SlowRegion* region : waited_for) ASSERT_TRUE(region->is_waited_for());

  expect_others_to_go_on();
  for (const size_t index : {1, 3, 0, 2}) {
    waited_for.at(index)->supply();
    next_success(slow.at(index).connection.requester_cq.get());
  }
  EXPECT_EQ(slow[2].source.bytes, Bytes(Pages::kUsualSize));
  EXPECT_EQ(slow[3].far.pages.data()[0], 7);
}

TEST_F(SlowPage, KeepsItsRegionAndItsQpFromGoingUntilTheCopyHasEnded) {
  for (const bool deregisters : {true, false}) {
    ContextPair slow;
    SlowRegion region(slow.remote);
    must(write(slow.source.sge(0, 64))
             .at(region.address(), region.mr->rkey)
             .post(slow.connection.requester.get()));
    ASSERT_TRUE(region.is_waited_for());
    auto destroying = std::async(std::launch::async, [&] {
      deregisters ? region.mr.reset() : slow.connection.responder.reset();
    });

    expect_others_to_go_on();
    EXPECT_EQ(destroying.wait_for(kQuietTime), std::future_status::timeout);
    region.supply();
    destroying.get();
    EXPECT_EQ(Bytes(region.pages.data(), region.pages.data() + 64), slow.source.slice(0, 64));
  }
}

TEST_F(SlowPage, DoesNotKeepTheDaemonFromStopping) {
  const OwnDaemon daemon;
  const ContextPair slow;
  const SlowRegion region(slow.remote);
  must(write(slow.source.sge())
           .at(region.address(), region.mr->rkey)
           .post(slow.connection.requester.get()));
  ASSERT_TRUE(region.is_waited_for());
  const std::string socket = abi::socket_path_from_environment();
  signal_daemon_of(slow.local, SIGTERM);
  EXPECT_TRUE(eventually([&] { return ::access(socket.c_str(), F_OK) != 0; }));
}

}  // namespace
}  // namespace urnic::verbs
