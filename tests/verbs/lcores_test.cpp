// How a context's queues are spread over a daemon's lcores, and gathered again. It needs three.
#include <list>
#include <set>

#include "raw_commands.h"

namespace urnic::verbs {
namespace {

unsigned lcore_of(const Owned<ibv_qp>& qp) {
  const nlohmann::json page = ask_json({{"command", "qp.list"},
                                        {"device", ibv_get_device_name(qp->context->device)},
                                        {"qp", qp->qp_num}});
  return page.at("items").at(0).at("lcore");
}

/// The requesters have a CQ each, and so have the responders.
struct Lcores : TwoDevices {
  static constexpr uint32_t kBytes = 20000;

  Lcores() {
    for (int i = 0; i < 3; ++i) connections.emplace_back(local, remote);
  }

  [[nodiscard]] std::set<unsigned> lcores_of(Owned<ibv_qp> Connection::* end) const {
    std::set<unsigned> lcores;
    for (const Connection& connection : connections) lcores.insert(lcore_of(connection.*end));
    return lcores;
  }

  /// Calls `meanwhile` while every connection has numbered messages in flight, and checks that each
  /// arrives once and in order.
  void expect_no_loss_across(const std::function<void()>& meanwhile) {
    constexpr uint32_t kMessages = 48;
    for (const Connection& connection : connections) {
      for (uint32_t i = 0; i < kMessages; ++i) {
        post_receive(connection.responder.get(), {target.sge()});
        Request request(IBV_WR_SEND_WITH_IMM, {source.sge()});
        must(request.operand(i).post(connection.requester.get()));
      }
    }
    meanwhile();
    for (const Connection& connection : connections) {
      for (uint32_t i = 0; i < kMessages; ++i) {
        ASSERT_EQ(next_success(connection.responder_cq.get()).imm_data, i);
        next_success(connection.requester_cq.get());
      }
    }
    EXPECT_EQ(target.bytes, source.bytes);
  }

  Buffer source = local.buffer(random_bytes(kBytes));
  Buffer target = remote.buffer(Bytes(kBytes));
  std::list<Connection> connections;
};

TEST_F(Lcores, OneContextUsesAllOfThem) {
  EXPECT_EQ(lcores_of(&Connection::requester).size(), 3);
  EXPECT_EQ(lcores_of(&Connection::responder).size(), 3);
  expect_no_loss_across([] {});
}

TEST_F(Lcores, OnlyTheFirstConnectionOfTwoSetsOfQueuesPairsThem) {
  for (const Connection& connection : connections) {
    EXPECT_EQ(lcore_of(connection.requester), lcore_of(connection.responder));
  }
  const Owned<ibv_qp> requester = local.qp(IBV_QPT_RC, connections.front().requester_cq.get());
  const Owned<ibv_qp> responder = remote.qp(IBV_QPT_RC, connections.back().responder_cq.get());
  connect(requester.get(), remote.address(), responder->qp_num);
  connect(responder.get(), local.address(), requester->qp_num);
  EXPECT_NE(lcore_of(requester), lcore_of(responder));
  must(write(source.sge()).at(target).post(requester.get()));
  next_success(connections.front().requester_cq.get());
  EXPECT_EQ(target.bytes, source.bytes);
}

TEST_F(Lcores, QpsThatShareACqShareAnLcore) {
  for (const Connection& connection : connections) {
    EXPECT_EQ(lcore_of(local.qp(IBV_QPT_UD, connection.requester_cq.get())),
              lcore_of(connection.requester));
  }
}

TEST_F(Lcores, AQpThatJoinsTwoCqsBringsTheirQpsTogether) {
  ibv_qp_init_attr_ex attributes =
      remote.qp_attributes(IBV_QPT_RC, connections.front().responder_cq.get());
  attributes.recv_cq = connections.back().responder_cq.get();
  Owned<ibv_qp> joining;
  expect_no_loss_across([&] { joining = remote.qp(attributes); });
  EXPECT_EQ(lcore_of(connections.front().responder), lcore_of(joining));
  EXPECT_EQ(lcore_of(connections.back().responder), lcore_of(joining));
  EXPECT_EQ(lcores_of(&Connection::responder).size(), 2);
  expect_no_loss_across([] {});
}

TEST_F(Lcores, AWindowGathersItsContextOnOne) {
  Owned<ibv_mw> window;
  expect_no_loss_across([&] { window = own(ibv_alloc_mw(local.pd.get(), IBV_MW_TYPE_1)); });
  connections.emplace_back(local, remote);
  EXPECT_EQ(lcores_of(&Connection::requester).size(), 1);
  expect_no_loss_across([] {});
}

TEST_F(Lcores, NoneWritesToARegionOnceItIsDeregistered) {
  Buffer doomed = remote.buffer(Bytes(kBytes));
  for (const Connection& connection : connections) {
    for (int i = 0; i < 60; ++i)
      must(write(source.sge()).at(doomed).post(connection.requester.get()));
  }
  doomed.mr.reset();
  std::ranges::fill(doomed.bytes, 0);
  for (const Connection& connection : connections) {
    for (int i = 0; i < 60; ++i) next_completion(connection.requester_cq.get());
  }
  EXPECT_EQ(doomed.bytes, Bytes(kBytes));
}

TEST_F(Lcores, AtomicsOnOneWordExcludeEachOther) {
  constexpr uint64_t kEach = 600;
  const Buffer counter = remote.buffer(Bytes(8));
  const Buffer results = local.buffer(Bytes(8 * connections.size()));
  for (uint64_t done = 0; done < kEach; done += 60) {
    size_t index = 0;
    for (const Connection& connection : connections) {
      Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {results.sge(8 * index++, 8)});
      for (int i = 0; i < 60; ++i) must(add.atomic(counter, 1).post(connection.requester.get()));
    }
    for (const Connection& connection : connections) {
      for (int i = 0; i < 60; ++i) next_success(connection.requester_cq.get());
    }
  }
  uint64_t sum = 0;
  std::memcpy(&sum, counter.bytes.data(), sizeof(sum));
  EXPECT_EQ(sum, kEach * connections.size());
}

TEST_F(Lcores, ACqThatIsArmedLateRingsItsOwnLcoreAlsoAfterAResize) {
  const auto channel = own(ibv_create_comp_channel(remote.context.get()));
  std::list<Connection> watched;
  for (int i = 0; i < 3; ++i) watched.emplace_back(local, remote, remote.cq(4, channel.get()));
  for (const Connection& connection : watched) {
    post_receive(connection.responder.get());
    ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
    must(ibv_resize_cq(connection.responder_cq.get(), 64));
    must(ibv_req_notify_cq(connection.responder_cq.get(), 0));
    ASSERT_TRUE(is_readable(channel->fd));
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    must(ibv_get_cq_event(channel.get(), &cq, &unused));
    ibv_ack_cq_events(cq, 1);
    EXPECT_EQ(cq, connection.responder_cq.get());
  }
}

TEST_F(Lcores, AnIdleContextAmongManyIsHeardBesideABusyOne) {
  struct Idle {
    explicit Idle(const Device& peer) : connection(device, peer) {}

    Device device{device_name(0)};
    Connection connection;
  };
  std::list<Idle> contexts;
  for (int i = 0; i < 40; ++i) contexts.emplace_back(remote);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      for (const Connection& connection : connections) {
        ASSERT_EQ(connection.run(write(source.sge(0, 8)).at(target)), IBV_WC_SUCCESS);
      }
    }
  });
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(kQuietTime);
    for (const Idle& idle : contexts) {
      ASSERT_EQ(idle.connection.run(Request(IBV_WR_RDMA_WRITE)), IBV_WC_SUCCESS);
    }
  }
}

TEST_F(Lcores, NoFrameSeesRulesHalfChanged) {
  // Either set passes every frame, but the catch-all of one without the other's exception would
  // not.
  const auto load = [](const char* exception) {
    ask_json({{"command", "flow.load"},
              {"device", "urnic1"},
              {"rules", {"priority=5 bth actions=drop", exception}}});
  };
  const auto dropped = [] {
    return ask_json({{"command", "stats"}, {"device", "urnic1"}})
        .at(0)
        .at("counters")
        .at("drop_by_rule");
  };
  const uint64_t dropped_before = dropped();
  for (int round = 0; round < 10; ++round) {
    expect_no_loss_across([&] {
      load("priority=1 udp.dport=4791 actions=roce");
      load("priority=2 ip actions=roce");
    });
  }
  ask_json({{"command", "flow.load"}, {"device", "urnic1"}, {"text", ""}});
  EXPECT_EQ(dropped(), dropped_before);
}

}  // namespace
}  // namespace urnic::verbs
