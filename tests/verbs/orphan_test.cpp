// What a program sees when its daemon is killed or told to stop. Each test has a daemon of its own.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <rdma/rdma_cma.h>

#include <csignal>
#include <future>

#include "own_daemon.h"

namespace urnic::verbs {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

struct Orphan : testing::TestWithParam<int> {
  void end_daemon() const { signal_daemon(GetParam()); }
  void signal_daemon(int signal) const { signal_daemon_of(local, signal); }

  OwnDaemon daemon;
  Device local{"urnic0"};
  Device remote{"urnic1"};
};

int next_cm_event(rdma_event_channel* channel) {
  rdma_cm_event* event = nullptr;
  return rdma_get_cm_event(channel, &event) != 0 ? errno : 0;
}

/// The ids of the next completions, which must all be flushed and be all that there is.
std::vector<uint64_t> flushed_ids(ibv_cq* cq, size_t count, uint32_t qp_number) {
  std::vector<uint64_t> ids;
  while (ids.size() < count) {
    const ibv_wc completion = next_completion(cq);
    EXPECT_EQ(completion.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(completion.qp_num, qp_number);
    ids.push_back(completion.wr_id);
  }
  ibv_wc extra{};
  EXPECT_EQ(ibv_poll_cq(cq, 1, &extra), 0);
  return ids;
}

TEST_P(Orphan, PollsGiveWhatCompletedAndThenFlushTheRestAndLaterWork) {
  const Buffer memory = local.buffer(Bytes(64));
  const Buffer target = remote.buffer(Bytes(64));
  const Connection connection(local, remote, {8, 8, 4, 4, 64});
  ibv_qp* qp = connection.requester.get();
  ibv_cq* cq = connection.requester_cq.get();
  // Entries of two sizes, round the ring.
  for (int round = 0; round < 11; ++round) {
    Request request = write(memory.sge(0, 8)).at(target);
    request.list.resize(round % 2 == 0 ? 1 : 4, memory.sge(0, 8));
    ASSERT_EQ(connection.run(request), IBV_WC_SUCCESS);
  }
  post_receive(connection.responder.get(), {target.sge()}, 1);
  ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
  post_receive(connection.responder.get(), {target.sge()}, 2);
  ASSERT_EQ(next_success(connection.responder_cq.get()).wr_id, 1);
  ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
  // The responder has no receive for these.
  must(send({4, memory.sge(0, 8)}).id(3).unsignalled().post(qp));
  must(send().id(4).post(qp));
  post_receive(qp, {}, 5);

  auto spinner = std::async(std::launch::async, flushed_ids, cq, 3, qp->qp_num);
  end_daemon();
  EXPECT_THAT(spinner.get(), ElementsAre(3, 4, 5));
  EXPECT_EQ(next_success(connection.responder_cq.get()).wr_id, 2);
  EXPECT_EQ(local.next_event().event_type, IBV_EVENT_DEVICE_FATAL);

  for (uint64_t id = 10; id < 50; id += 2) {
    must(send().id(id).post(qp));
    post_receive(qp, {}, id + 1);
    EXPECT_THAT(flushed_ids(cq, 2, qp->qp_num), UnorderedElementsAre(id, id + 1));
  }
  EXPECT_EQ(ibv_destroy_cq(cq), EBUSY);
}

TEST_P(Orphan, AnExtendedPollFlushesMoreThanTheCqHolds) {
  ibv_cq_init_attr_ex attributes{.cqe = 2, .wc_flags = IBV_WC_EX_WITH_QP_NUM};
  const auto cq = own(ibv_create_cq_ex(local.context.get(), &attributes));
  const auto qp = local.qp(IBV_QPT_UD, ibv_cq_ex_to_cq(cq.get()));
  auto destroyed = local.qp(IBV_QPT_UD, ibv_cq_ex_to_cq(cq.get()));
  activate(qp.get());
  activate(destroyed.get());
  post_receive(destroyed.get(), {}, 99);
  destroyed.reset();
  for (uint64_t id = 0; id < 7; ++id) post_receive(qp.get(), {}, id);
  end_daemon();
  ibv_poll_cq_attr none{};
  for (uint64_t id = 0; id < 7; ++id) {
    ASSERT_TRUE(eventually([&] { return ibv_start_poll(cq.get(), &none) == 0; }));
    EXPECT_EQ(cq->wr_id, id);
    EXPECT_EQ(cq->status, IBV_WC_WR_FLUSH_ERR);
    ibv_end_poll(cq.get());
  }
  EXPECT_EQ(ibv_start_poll(cq.get(), &none), ENOENT);
}

TEST_P(Orphan, ThoseWhoWaitForEventsWake) {
  const auto channel = own(ibv_create_comp_channel(remote.context.get()));
  const auto idle_channel = own(ibv_create_comp_channel(remote.context.get()));
  const Connection connection(local, remote, remote.cq(8, channel.get()));
  ibv_cq* cq = connection.responder_cq.get();
  const auto next_event = [&] {
    ibv_cq* woken = nullptr;
    void* unused = nullptr;
    if (ibv_get_cq_event(channel.get(), &woken, &unused) != 0) return errno;
    EXPECT_EQ(woken, cq);
    ibv_ack_cq_events(woken, 1);
    return 0;
  };
  post_receive(connection.responder.get(), {}, 1);
  must(ibv_req_notify_cq(cq, 1));
  rdma_event_channel* cm_channel = rdma_create_event_channel();
  ASSERT_NE(cm_channel, nullptr);
  auto blocked = std::async(std::launch::async, next_event);
  auto polling = std::async(std::launch::async, [&] { return is_readable(idle_channel->fd); });
  auto connecting = std::async(std::launch::async, next_cm_event, cm_channel);
  EXPECT_EQ(blocked.wait_for(kQuietTime), std::future_status::timeout);

  end_daemon();
  EXPECT_EQ(blocked.get(), 0);
  EXPECT_TRUE(polling.get());
  EXPECT_EQ(connecting.get(), ENODEV);
  EXPECT_EQ(next_cm_event(cm_channel), ENODEV);
  EXPECT_EQ(next_event(), EIO) << "it is not armed";
  EXPECT_THAT(flushed_ids(cq, 1, connection.responder->qp_num), ElementsAre(1));
  must(ibv_req_notify_cq(cq, 0));
  EXPECT_EQ(next_event(), EIO) << "nothing is posted";
  post_receive(connection.responder.get(), {}, 2);
  EXPECT_EQ(next_event(), 0);
  rdma_destroy_event_channel(cm_channel);
}

TEST_P(Orphan, ANonBlockingCmChannelIsEmptyWithoutAskingTheDaemon) {
  rdma_event_channel* channel = rdma_create_event_channel();
  ASSERT_NE(channel, nullptr);
  ASSERT_EQ(::fcntl(channel->fd, F_SETFL, O_NONBLOCK), 0);
  signal_daemon(SIGSTOP);
  auto reader = std::async(std::launch::async, [&] {
    // Many times, as the daemon does not stop at once.
    for (int i = 0; i < 1000; ++i) ASSERT_EQ(next_cm_event(channel), EAGAIN);
  });
  EXPECT_EQ(reader.wait_for(kPatience), std::future_status::ready);
  signal_daemon(SIGCONT);
  reader.get();
  end_daemon();
  EXPECT_TRUE(eventually([&] { return next_cm_event(channel) == ENODEV; }));
  rdma_destroy_event_channel(channel);
}

TEST_P(Orphan, AnSrqIsFlushedOnceAndItsOtherCqFails) {
  const auto srq = remote.srq(4);
  const Connection one(local, remote, remote.cq(), kDefaultCap, srq.get());
  const Connection other(local, remote, remote.cq(), kDefaultCap, srq.get());
  for (const uint64_t id : {1, 2, 3}) post_receive(srq.get(), {}, id);
  ASSERT_EQ(one.run(send()), IBV_WC_SUCCESS);
  ASSERT_EQ(next_success(one.responder_cq.get()).wr_id, 1);
  end_daemon();
  EXPECT_THAT(flushed_ids(one.responder_cq.get(), 2, one.responder->qp_num), ElementsAre(2, 3));
  ibv_wc completion{};
  EXPECT_EQ(ibv_poll_cq(other.responder_cq.get(), 1, &completion), -EIO);
  post_receive(srq.get(), {}, 4);
  EXPECT_THAT(flushed_ids(other.responder_cq.get(), 1, other.responder->qp_num), ElementsAre(4));
  EXPECT_EQ(ibv_destroy_srq(srq.get()), EBUSY);
}

INSTANTIATE_TEST_SUITE_P(, Orphan, testing::Values(SIGKILL, SIGTERM),
                         [](const auto& info) { return ::sigabbrev_np(info.param); });

}  // namespace
}  // namespace urnic::verbs
