// Work queues, completion queues and their channels.

#include <fcntl.h>

#include <array>
#include <future>
#include <set>

#include "verbs/fixture.h"

namespace urnic::verbs {
namespace {

uint32_t depth_of(ibv_qp* qp, uint32_t ibv_qp_cap::* queue) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  must(ibv_query_qp(qp, &attributes, IBV_QP_CAP, &initial));
  return attributes.cap.*queue;
}

/// Leaves one completion in the responder's CQ.
void deliver(const Connection& connection, uint64_t wr_id = 0) {
  post_receive(connection.responder.get(), {}, wr_id);
  ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
}

Owned<ibv_cq> extended_cq(const Device& device, ibv_cq_init_attr_ex attributes) {
  return own(ibv_cq_ex_to_cq(ibv_create_cq_ex(device.context.get(), &attributes)));
}

ibv_cq_ex* start_batch(const Owned<ibv_cq>& plain) {
  auto* cq = reinterpret_cast<ibv_cq_ex*>(plain.get());
  ibv_poll_cq_attr attributes{};
  if (!eventually([&] { return ibv_start_poll(cq, &attributes) == 0; })) must(ETIMEDOUT);
  return cq;
}

using Posting = TwoDevices;

TEST_F(Posting, OneReceiveTooManyIsTheOnlyOneRefused) {
  const Connection connection(local, remote, {.max_send_wr = 8, .max_recv_wr = 5});
  const uint32_t depth = depth_of(connection.responder.get(), &ibv_qp_cap::max_recv_wr);
  std::vector<ibv_recv_wr> chain(depth + 1);
  for (uint32_t i = 0; i < depth; ++i) chain[i] = {i, &chain[i + 1]};
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_recv(connection.responder.get(), chain.data(), &bad), ENOMEM);
  EXPECT_EQ(bad, &chain.back());
  for (uint32_t i = 0; i < depth; ++i) {
    ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
    EXPECT_EQ(next_success(connection.responder_cq.get()).wr_id, i);
  }
}

TEST_F(Posting, AQueueOfOneIsFreeAgainAfterEachPoll) {
  const Connection connection(local, remote, {.max_send_wr = 1, .max_recv_wr = 1});
  for (uint64_t round = 0; round < 1000; ++round) {
    deliver(connection, round);
    ASSERT_EQ(next_success(connection.responder_cq.get()).wr_id, round);
  }
}

TEST_F(Posting, ABatchThatFailsOrIsAbortedPostsNothing) {
  const Connection connection(local, remote, {.max_send_wr = 2, .max_recv_wr = 2});
  const uint32_t depth = depth_of(connection.requester.get(), &ibv_qp_cap::max_send_wr);
  for (int i = 0; i < 2; ++i) post_receive(connection.responder.get());
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(connection.requester.get());
  const auto build = [&](uint32_t count) {
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    while (count-- != 0) ibv_wr_send(qp);
  };
  build(depth + 1);
  EXPECT_EQ(ibv_wr_complete(qp), ENOMEM);
  build(2);
  ibv_wr_abort(qp);
  EXPECT_TRUE(stays_empty(connection.requester_cq.get()));
  build(2);
  EXPECT_EQ(ibv_wr_complete(qp), 0);
  for (int i = 0; i < 2; ++i) next_success(connection.requester_cq.get());
}

TEST_F(Posting, IsRefusedInReset) {
  const auto cq = local.cq();
  const auto qp = local.qp(IBV_QPT_RC, cq.get());
  ibv_recv_wr request{};
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_recv(qp.get(), &request, &bad), EINVAL);
  EXPECT_EQ(send().post(qp.get()), EINVAL);
}

TEST_F(Posting, SendsAreRefusedUntilRtsThoughReceivesAreNot) {
  const auto cq = local.cq();
  const auto receive_cq = local.cq();
  ibv_qp_init_attr_ex attributes = local.qp_attributes(IBV_QPT_UD, cq.get());
  attributes.recv_cq = receive_cq.get();
  const auto qp = local.qp(attributes);
  const auto ah = local.ah(remote.address());
  Request datagram = send().to(ah.get(), 0xabcdef);
  for (int life = 0; life < 2; ++life) {
    move_to(qp.get(), IBV_QPS_INIT, {.port_num = kPort},
            IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY);
    post_receive(qp.get());
    ASSERT_EQ(datagram.post(qp.get()), EINVAL);
    move_to(qp.get(), IBV_QPS_RTR);
    ASSERT_EQ(datagram.post(qp.get()), EINVAL);
    move_to(qp.get(), IBV_QPS_RTS, {}, IBV_QP_SQ_PSN);
    EXPECT_TRUE(stays_empty(cq.get()));
    must(datagram.post(qp.get()));
    next_success(cq.get());
    move_to(qp.get(), IBV_QPS_RESET);
  }
}

TEST_F(Posting, ABatchIsRefusedUntilRts) {
  const auto cq = local.cq();
  const auto plain = local.qp(IBV_QPT_RC, cq.get());
  move_to(plain.get(), IBV_QPS_INIT, {.port_num = kPort},
          IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(plain.get());
  ibv_wr_start(qp);
  ibv_wr_send(qp);
  EXPECT_EQ(ibv_wr_complete(qp), EINVAL);
}

TEST_F(Posting, TheInlineLimitCanBeFoundByTrial) {
  const auto cq = local.cq();
  uint32_t limit = 0;
  // The shim refuses by itself, so only the sizes that it accepts cost a call to the daemon.
  for (uint32_t size = 0; size <= 4096; ++size) {
    ibv_qp_init_attr_ex attributes = local.qp_attributes(IBV_QPT_RC, cq.get(), {1, 1, 1, 1, size});
    if (refusal(ibv_create_qp_ex(local.context.get(), &attributes)) != 0) continue;
    ASSERT_LE(size, limit + 1) << "a smaller size was refused";
    ASSERT_GE(attributes.cap.max_inline_data, size);
    limit = size;
  }
  ASSERT_GE(limit, 512U);

  const Connection connection(local, remote, {1, 1, 1, 1, limit});
  const Buffer target = remote.buffer(Bytes(limit));
  Bytes source = random_bytes(limit + 1);
  const auto post = [&](uint32_t size) {
    return send({{address_of(source.data()), size}})
        .flag(IBV_SEND_INLINE)
        .post(connection.requester.get());
  };
  EXPECT_EQ(post(limit + 1), ENOMEM);
  ASSERT_EQ(post(limit), 0);
  std::ranges::fill(source, 0);
  post_receive(connection.responder.get(), {target.sge()});
  next_success(connection.responder_cq.get());
  EXPECT_EQ(target.bytes, random_bytes(limit));
}

struct Channel : TwoDevices {
  /// False if no event came in time.
  bool take_event(std::chrono::milliseconds limit = kPatience) const {
    if (!is_readable(channel->fd, limit)) return false;
    ibv_cq* named = nullptr;
    void* context = nullptr;
    if (ibv_get_cq_event(channel.get(), &named, &context) != 0) return false;
    EXPECT_EQ(named, cq);
    ibv_ack_cq_events(named, 1);
    return true;
  }
  void stop_blocking() const { ASSERT_EQ(::fcntl(channel->fd, F_SETFL, O_NONBLOCK), 0); }

  Owned<ibv_comp_channel> channel = own(ibv_create_comp_channel(remote.context.get()));
  Connection connection{local, remote, extended_cq(remote, {.cqe = 256, .channel = channel.get()})};
  ibv_cq* cq = connection.responder_cq.get();
};

TEST_F(Channel, OneArmingGivesOneEvent) {
  must(ibv_req_notify_cq(cq, 0));
  EXPECT_FALSE(take_event(kQuietTime));
  deliver(connection);
  deliver(connection);
  EXPECT_TRUE(take_event());
  EXPECT_FALSE(take_event(kQuietTime));
}

TEST_F(Channel, NoWakeUpIsLostWhenArmingRacesWithArrival) {
  // Only one message is ever on its way, so that no later one can make up for a lost event.
  std::minstd_rand random(1);
  for (int round = 0; round < 5000; ++round) {
    post_receive(connection.responder.get());
    must(send().post(connection.requester.get()));
    const auto arm_at = std::chrono::steady_clock::now() + 1ns * (random() % 30'000);
    while (std::chrono::steady_clock::now() < arm_at) continue;
    must(ibv_req_notify_cq(cq, 0));
    ASSERT_TRUE(take_event()) << "in round " << round;
    ibv_wc completion{};
    ASSERT_EQ(ibv_poll_cq(cq, 1, &completion), 1);
    next_success(connection.requester_cq.get());
  }
}

TEST_F(Channel, AnErrorCountsAsSolicited) {
  must(ibv_req_notify_cq(cq, 1));
  post_receive(connection.responder.get());
  move_to(connection.responder.get(), IBV_QPS_ERR);
  EXPECT_TRUE(take_event());
}

TEST_F(Channel, ArmingWorksInsideABatchOfPolls) {
  deliver(connection);
  ibv_cq_ex* batch = start_batch(connection.responder_cq);
  EXPECT_EQ(ibv_req_notify_cq(cq, 0), 0);
  ibv_end_poll(batch);
  deliver(connection);
  EXPECT_TRUE(take_event());
}

TEST_F(Channel, BothKindsOfEventHonourNonBlockingMode) {
  stop_blocking();
  void* context = nullptr;
  EXPECT_EQ(ibv_get_cq_event(channel.get(), &cq, &context), -1);
  EXPECT_EQ(errno, EAGAIN);
  ASSERT_EQ(::fcntl(remote.context->async_fd, F_SETFL, O_NONBLOCK), 0);
  ibv_async_event event{};
  EXPECT_EQ(ibv_get_async_event(remote.context.get(), &event), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(Channel, UnreadEventsOfADestroyedCqAreNeverDelivered) {
  stop_blocking();
  must(ibv_req_notify_cq(cq, 0));
  deliver(connection);
  ASSERT_TRUE(is_readable(channel->fd));
  connection.responder.reset();
  connection.responder_cq.reset();
  EXPECT_FALSE(take_event(kQuietTime));
}

TEST_F(Channel, DestroyingACqWaitsForItsEventsToBeAcknowledged) {
  must(ibv_req_notify_cq(cq, 0));
  deliver(connection);
  void* context = nullptr;
  ASSERT_TRUE(is_readable(channel->fd));
  ASSERT_EQ(ibv_get_cq_event(channel.get(), &cq, &context), 0);
  connection.responder.reset();
  auto destroyed =
      std::async(std::launch::async, ibv_destroy_cq, connection.responder_cq.release());
  ASSERT_EQ(destroyed.wait_for(kQuietTime), std::future_status::timeout);
  ibv_ack_cq_events(cq, 1);
  EXPECT_EQ(destroyed.get(), 0);
}

TEST_F(Channel, ArmingSurvivesAResize) {
  must(ibv_req_notify_cq(cq, 0));
  must(ibv_resize_cq(cq, 1000));
  deliver(connection);
  EXPECT_TRUE(take_event());
}

using Completions = TwoDevices;

TEST_F(Completions, ResizingKeepsEntriesAndTheirData) {
  const Connection connection(local, remote, remote.cq(8));
  ibv_cq* cq = connection.responder_cq.get();
  const Buffer source = local.buffer(random_bytes(12 * 16));
  const Buffer target = remote.buffer(Bytes(12 * 16));
  const auto transfer = [&](uint32_t first, uint32_t end) {
    for (uint32_t i = first; i < end; ++i) {
      post_receive(connection.responder.get(), {target.sge(i * 16, 16)}, i);
      ASSERT_EQ(connection.run(send({source.sge(i * 16, 16)})), IBV_WC_SUCCESS);
    }
  };
  // These leave six entries that straddle the end of the ring.
  transfer(0, 4);
  for (int i = 0; i < 4; ++i) next_success(cq);
  transfer(4, 10);
  EXPECT_EQ(ibv_resize_cq(cq, 4), EINVAL);
  must(ibv_resize_cq(cq, 100));
  EXPECT_GE(cq->cqe, 100);
  transfer(10, 12);
  must(ibv_resize_cq(cq, 8));
  for (uint64_t i = 4; i < 12; ++i) EXPECT_EQ(next_success(cq).wr_id, i);
  EXPECT_EQ(target.bytes, source.bytes);
}

/// Sends one message more than the responder's CQ holds.
void overrun(const Connection& connection, const Device& receiver) {
  for (int i = 0; i < connection.responder_cq->cqe; ++i) deliver(connection);
  EXPECT_TRUE(receiver.has_no_event());
  post_receive(connection.responder.get());
  must(send().post(connection.requester.get()));
}

TEST_F(Completions, OverrunIsReportedForTheCq) {
  const Connection connection(local, remote, remote.cq(4));
  overrun(connection, remote);
  const ibv_async_event event = remote.next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
  EXPECT_EQ(event.element.cq, connection.responder_cq.get());
}

TEST_F(Completions, OverrunThenFailsTheQp) {
  const Connection connection(local, remote, remote.cq(4));
  overrun(connection, remote);
  ASSERT_EQ(remote.next_event().event_type, IBV_EVENT_CQ_ERR);
  const ibv_async_event event = remote.next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_FATAL);
  EXPECT_EQ(event.element.qp, connection.responder.get());
}

TEST_F(Completions, OverrunCanBeIgnored) {
  const Connection connection(local, remote,
                              extended_cq(remote, {.cqe = 4,
                                                   .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
                                                   .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN}));
  for (int i = 0; i < 10; ++i) deliver(connection);
  EXPECT_TRUE(remote.has_no_event());
}

TEST_F(Completions, ExtendedFieldsDescribeTheMessageAndItsTime) {
  constexpr uint64_t kFields = uint64_t{IBV_WC_STANDARD_FLAGS} |
                               IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                               IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
  const Connection connection(local, remote, extended_cq(remote, {.cqe = 4, .wc_flags = kFields}));
  const Buffer source = local.buffer(random_bytes(100));
  const Buffer target = remote.buffer(Bytes(100));
  const auto device_clock = [&] {
    ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    must(ibv_query_rt_values_ex(remote.context.get(), &values));
    return static_cast<uint64_t>(values.raw_clock.tv_nsec);
  };
  // The device reads its clock once for a whole pass, so a round trip puts that after `before`.
  const uint64_t before = device_clock();
  ASSERT_EQ(connection.run(Request(IBV_WR_RDMA_WRITE)), IBV_WC_SUCCESS);
  post_receive(connection.responder.get(), {target.sge()}, 5);
  ASSERT_EQ(connection.run(Request(IBV_WR_SEND_WITH_IMM, {source.sge()}).operand(9)),
            IBV_WC_SUCCESS);

  ibv_cq_ex* cq = start_batch(connection.responder_cq);
  EXPECT_EQ(cq->wr_id, 5U);
  EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
  EXPECT_EQ(ibv_wc_read_vendor_err(cq), 0U);
  EXPECT_EQ(ibv_wc_read_byte_len(cq), 100U);
  EXPECT_EQ(ibv_wc_read_imm_data(cq), 9U);
  EXPECT_EQ(ibv_wc_read_wc_flags(cq), IBV_WC_WITH_IMM);
  EXPECT_EQ(ibv_wc_read_qp_num(cq), connection.responder->qp_num);
  EXPECT_EQ(ibv_wc_read_slid(cq), 0U);
  EXPECT_EQ(ibv_wc_read_dlid_path_bits(cq), 0);
  EXPECT_GE(ibv_wc_read_completion_ts(cq), before);
  EXPECT_LE(ibv_wc_read_completion_ts(cq), device_clock());
  EXPECT_NEAR(ibv_wc_read_completion_wallclock_ns(cq) / 1e9, ::time(nullptr), 60);
  EXPECT_EQ(target.bytes, source.bytes);
  EXPECT_EQ(ibv_next_poll(cq), ENOENT);
  ibv_end_poll(cq);
}

TEST_F(Completions, TheWallClockKeepsOneDistanceFromTheDevicesClock) {
  constexpr uint64_t kFields =
      IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
  const Connection connection(local, remote, extended_cq(remote, {.cqe = 4, .wc_flags = kFields}));
  std::set<uint64_t> distances;
  for (int message = 0; message < 200; ++message) {
    deliver(connection);
    ibv_cq_ex* cq = start_batch(connection.responder_cq);
    for (int reading = 0; reading < 100; ++reading) {
      distances.insert(ibv_wc_read_completion_wallclock_ns(cq) - ibv_wc_read_completion_ts(cq));
    }
    ibv_end_poll(cq);
  }
  EXPECT_EQ(distances.size(), 1U);
}

TEST_F(Completions, ResettingOrDestroyingAQpRemovesOnlyItsOwn) {
  const auto cq = local.cq();
  std::array<Owned<ibv_qp>, 3> qps;
  for (auto& qp : qps) {
    qp = local.qp(IBV_QPT_UD, cq.get());
    activate(qp.get());
  }
  const auto ah = local.ah(remote.address());
  for (uint64_t id = 0; id < 9; ++id) {
    ibv_qp* qp = qps.at(id % 3).get();
    must(send().id(id).to(ah.get(), 0xabcdef).post(qp));
    // Moving to ERR completes whatever is posted, before the call returns.
    move_to(qp, IBV_QPS_ERR);
  }
  move_to(qps[0].get(), IBV_QPS_RESET);
  qps[2].reset();
  for (const uint64_t id : {1, 4, 7}) EXPECT_EQ(next_completion(cq.get()).wr_id, id);
  EXPECT_TRUE(stays_empty(cq.get()));
}

TEST_F(Completions, AResetQpHasItsWholeQueuesAgain) {
  const Connection connection(local, remote, {.max_send_wr = 4, .max_recv_wr = 4});
  for (int life = 0; life < 3; ++life) {
    for (uint64_t i = 0; i < 4; ++i) {
      post_receive(connection.responder.get(), {}, life);
      must(send().post(connection.requester.get()));
    }
    EXPECT_EQ(next_success(connection.responder_cq.get()).wr_id, uint64_t(life));
    move_to(connection.requester.get(), IBV_QPS_RESET);
    move_to(connection.responder.get(), IBV_QPS_RESET);
    connect(connection.requester.get(), remote.address(), connection.responder->qp_num);
    connect(connection.responder.get(), local.address(), connection.requester->qp_num);
  }
}

struct SharedReceives : TwoDevices {
  SharedReceives() {
    for (uint64_t id = 0; id < 8; ++id) post_receive(srq.get(), {}, id);
  }
  void consume(uint64_t first, uint64_t end) const {
    for (uint64_t id = first; id < end; ++id) {
      ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
      EXPECT_EQ(next_success(connection.responder_cq.get()).wr_id, id);
    }
  }
  int modify(ibv_srq_attr attributes, int mask) const {
    return ibv_modify_srq(srq.get(), &attributes, mask);
  }

  Owned<ibv_srq> srq = remote.srq(8);
  Connection connection{local, remote, remote.cq(), kDefaultCap, srq.get()};
};

TEST_F(SharedReceives, AFailedQpLeavesThemToTheOthers) {
  const Connection doomed(local, remote, remote.cq(), kDefaultCap, srq.get());
  move_to(doomed.responder.get(), IBV_QPS_ERR);
  consume(0, 8);
  EXPECT_TRUE(stays_empty(doomed.responder_cq.get()));
}

TEST_F(SharedReceives, AFailedQpSaysOnceThatItHasTakenItsLast) {
  move_to(connection.responder.get(), IBV_QPS_ERR);
  const ibv_async_event event = remote.next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_EQ(event.element.qp, connection.responder.get());
  EXPECT_TRUE(remote.has_no_event());
}

TEST_F(SharedReceives, TheLimitFiresOnceAndClears) {
  must(modify({.srq_limit = 4}, IBV_SRQ_LIMIT));
  consume(0, 4);
  EXPECT_TRUE(remote.has_no_event());
  consume(4, 5);
  const ibv_async_event event = remote.next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  EXPECT_EQ(event.element.srq, srq.get());
  consume(5, 8);
  EXPECT_TRUE(remote.has_no_event());
  ibv_srq_attr attributes{};
  must(ibv_query_srq(srq.get(), &attributes));
  EXPECT_EQ(attributes.srq_limit, 0U);
}

TEST_F(SharedReceives, ResizingKeepsWhatIsPosted) {
  consume(0, 3);
  EXPECT_EQ(modify({.max_wr = 2}, IBV_SRQ_MAX_WR), EINVAL);
  must(modify({.max_wr = 32}, IBV_SRQ_MAX_WR));
  ibv_srq_attr granted{};
  must(ibv_query_srq(srq.get(), &granted));
  ASSERT_GE(granted.max_wr, 32U);
  const uint64_t end = 3 + granted.max_wr;
  for (uint64_t id = 8; id < end; ++id) post_receive(srq.get(), {}, id);
  ibv_recv_wr extra{};
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_srq_recv(srq.get(), &extra, &bad), ENOMEM);
  consume(3, end);
}

using QueueLimits = TwoDevices;

TEST_F(QueueLimits, DeepQueuesCanBeFilledAgainAndAgain) {
  constexpr uint32_t kDepth = 16384;
  const Connection connection(local, remote, {.max_send_wr = kDepth, .max_recv_wr = kDepth});
  // Five rounds take the entries' 16-bit indices past their wrap.
  for (int round = 0; round < 5; ++round) {
    for (uint32_t i = 0; i < kDepth; ++i) post_receive(connection.responder.get(), {}, i);
    for (uint32_t i = 0; i < kDepth; ++i) must(send().id(i).post(connection.requester.get()));
    ASSERT_EQ(send().post(connection.requester.get()), ENOMEM);
    for (uint32_t i = 0; i < kDepth; ++i) {
      ASSERT_EQ(next_success(connection.requester_cq.get()).wr_id, i);
      ASSERT_EQ(next_success(connection.responder_cq.get()).wr_id, i);
    }
  }
}

TEST_F(QueueLimits, ACqHoldsAMillionCompletions) {
  constexpr uint32_t kEntries = 1 << 20;
  constexpr uint32_t kDepth = 16384;
  const auto cq = local.cq(kEntries);
  std::vector<Owned<ibv_qp>> qps;
  for (uint64_t id = 0; id < kEntries;) {
    ibv_qp* qp = qps.emplace_back(local.qp(IBV_QPT_UD, cq.get(), {.max_recv_wr = kDepth})).get();
    activate(qp);
    for (uint32_t i = 0; i < kDepth; ++i) post_receive(qp, {}, id++);
    move_to(qp, IBV_QPS_ERR);
  }
  for (uint64_t id = 0; id < kEntries; ++id) ASSERT_EQ(next_completion(cq.get()).wr_id, id);
  EXPECT_TRUE(local.has_no_event());
}

TEST_F(QueueLimits, EachReportedLimitIsGrantedAndOneMoreIsNot) {
  const ibv_device_attr limits = local.limits().orig_attr;
  const auto cq = local.cq();
  const auto try_qp = [&](ibv_qp_cap cap) {
    ibv_qp_init_attr_ex attributes = local.qp_attributes(IBV_QPT_RC, cq.get(), cap);
    return refusal(ibv_create_qp_ex(local.context.get(), &attributes));
  };
  const auto try_srq = [&](uint32_t max_wr, uint32_t max_sge) {
    ibv_srq_init_attr attributes{.attr = {max_wr, max_sge}};
    return refusal(ibv_create_srq(local.pd.get(), &attributes));
  };
  for (const uint32_t excess : {0, 1}) {
    const int expected = excess == 0 ? 0 : EINVAL;
    EXPECT_EQ(try_qp({.max_send_wr = limits.max_qp_wr + excess}), expected);
    EXPECT_EQ(try_qp({.max_recv_wr = limits.max_qp_wr + excess}), expected);
    EXPECT_EQ(try_qp({.max_send_sge = limits.max_sge + excess}), expected);
    EXPECT_EQ(try_qp({.max_recv_sge = limits.max_sge + excess}), expected);
    EXPECT_EQ(try_srq(limits.max_srq_wr + excess, 1), expected);
    EXPECT_EQ(try_srq(1, limits.max_srq_sge + excess), expected);
    EXPECT_EQ(refusal(ibv_create_cq(local.context.get(), limits.max_cqe + excess, {}, {}, 0)),
              expected);
  }
}

TEST_F(QueueLimits, ReadsInFlightAreLimitedAsReported) {
  const Connection connection(local, remote);
  const ibv_device_attr limits = local.limits().orig_attr;
  ASSERT_GE(std::min(limits.max_qp_init_rd_atom, limits.max_qp_rd_atom), 16);
  move_to(connection.requester.get(), IBV_QPS_SQD);
  for (const int excess : {0, 1}) {
    ibv_qp_attr attributes{.max_rd_atomic = uint8_t(limits.max_qp_init_rd_atom + excess),
                           .max_dest_rd_atomic = uint8_t(limits.max_qp_rd_atom + excess)};
    for (const int mask : {IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MAX_DEST_RD_ATOMIC}) {
      EXPECT_EQ(ibv_modify_qp(connection.requester.get(), &attributes, mask), excess * EINVAL);
    }
  }
}

}  // namespace
}  // namespace urnic::verbs
