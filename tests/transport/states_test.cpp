// The QP state machine, and the events of queue pairs, shared receive queues and completion queues.

#include "harness.h"
#include "transport/qp_transitions.h"

namespace urnic::test {
namespace {

using abi::Arming;
using testing::ElementsAre;
using testing::IsEmpty;

struct Masks {
  uint32_t required = 0;
  uint32_t optional = 0;
};

uint32_t only_if(bool condition, uint32_t mask) { return condition ? mask : 0; }

/// Linux's table of transitions, written by QP type so as to share no shape with the transport's.
std::optional<Masks> masks_for(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const auto is = [&](ibv_qp_state a, ibv_qp_state b) { return from == a && to == b; };
  const bool resumes = is(IBV_QPS_RTS, IBV_QPS_RTS) || is(IBV_QPS_SQD, IBV_QPS_RTS);
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{};

  if (type == IBV_QPT_RAW_PACKET) {
    if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{IBV_QP_PORT};
    if (is(IBV_QPS_INIT, IBV_QPS_INIT) || is(IBV_QPS_INIT, IBV_QPS_RTR)) return Masks{};
    if (is(IBV_QPS_RTR, IBV_QPS_RTS) || is(IBV_QPS_RTS, IBV_QPS_RTS)) {
      return Masks{0, IBV_QP_RATE_LIMIT};
    }
    return std::nullopt;
  }

  const uint32_t init =
      IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{init};
  if (is(IBV_QPS_INIT, IBV_QPS_INIT)) return Masks{0, init};
  if (is(IBV_QPS_RTS, IBV_QPS_SQD)) return Masks{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};

  if (type == IBV_QPT_UD) {
    if (is(IBV_QPS_INIT, IBV_QPS_RTR) || is(IBV_QPS_SQD, IBV_QPS_SQD)) {
      return Masks{0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY};
    }
    if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Masks{IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY};
    if (resumes || is(IBV_QPS_SQE, IBV_QPS_RTS)) return Masks{0, IBV_QP_CUR_STATE | IBV_QP_QKEY};
    return std::nullopt;
  }

  const bool reliable = type != IBV_QPT_UC;
  const bool asks = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
  const bool answers = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
  const uint32_t common = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PATH_MIG_STATE;
  const uint32_t asking =
      only_if(reliable, IBV_QP_TIMEOUT) |
      only_if(asks, IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  const uint32_t answering = only_if(answers, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  const uint32_t running = IBV_QP_CUR_STATE | common | only_if(answers, IBV_QP_MIN_RNR_TIMER);
  if (is(IBV_QPS_INIT, IBV_QPS_RTR)) {
    return Masks{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | answering,
                 IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX};
  }
  if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Masks{IBV_QP_SQ_PSN | asking, running};
  if (resumes) return Masks{0, running};
  if (is(IBV_QPS_SQD, IBV_QPS_SQD)) {
    return Masks{0, IBV_QP_AV | IBV_QP_PKEY_INDEX | common | only_if(reliable, IBV_QP_PORT) |
                        asking | answering};
  }
  if (is(IBV_QPS_SQE, IBV_QPS_RTS) && !reliable) {
    return Masks{0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS};
  }
  return std::nullopt;
}

/// Linux strips these from a program's mask before it looks at the table.
uint32_t ignored_by(ibv_qp_type type) {
  return only_if(type == IBV_QPT_XRC_SEND, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) |
         only_if(type == IBV_QPT_XRC_RECV,
                 IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

class Transitions : public testing::Test {
 protected:
  Transitions() { std::ranges::copy(port_.gids[0].bytes, wanted_.ah_attr.grh.dgid.raw); }

  bool allows(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, uint32_t mask) {
    wanted_.qp_state = to;
    wanted_.cur_qp_state = from;
    try {
      return transport::modified(type, {.qp_state = from}, wanted_, mask, port_).qp_state == to;
    } catch (const abi::Error& error) {
      EXPECT_EQ(error.code(), EINVAL);
      return false;
    }
  }

  void check(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
    SCOPED_TRACE(testing::Message() << "type " << type << ", from " << from << " to " << to);
    const std::optional<Masks> masks = masks_for(type, from, to);
    const uint32_t least = IBV_QP_STATE | masks.value_or(Masks{}).required;
    EXPECT_EQ(allows(type, from, to, least), masks.has_value());
    if (from == to) {
      EXPECT_EQ(allows(type, from, to, 0), masks.has_value());
    }
    for (uint32_t bit = IBV_QP_STATE << 1; bit != 0; bit <<= 1) {
      const bool is_free = masks && ((masks->optional | ignored_by(type)) & bit) != 0;
      EXPECT_EQ(allows(type, from, to, least ^ bit), is_free) << "with bit " << bit << " flipped";
    }
    if (masks) {
      EXPECT_TRUE(allows(type, from, to, least | masks->optional));
    }
  }

  transport::Port port_{.gids = {wire::IpAddress::from_ipv4({192, 0, 2, 1})}};
  ibv_qp_attr wanted_{.path_mtu = IBV_MTU_1024,
                      .ah_attr = {.is_global = 1, .port_num = 1},
                      .port_num = 1,
                      .alt_port_num = 1};
};

TEST_F(Transitions, EachNeedsItsRequiredBitsAndTakesOnlyItsOptionalOnes) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET,
                                 IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV}) {
    for (int from = IBV_QPS_RESET; from <= IBV_QPS_ERR; ++from) {
      for (int to = IBV_QPS_RESET; to <= IBV_QPS_ERR; ++to) {
        check(type, static_cast<ibv_qp_state>(from), static_cast<ibv_qp_state>(to));
      }
    }
  }
}

TEST_F(Transitions, ValuesThatThePortCannotServeAreRefused) {
  const uint32_t mask = IBV_QP_STATE | masks_for(IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR)->required;
  const std::vector<void (*)(ibv_qp_attr&)> spoilers = {
      [](ibv_qp_attr& a) { a.ah_attr.is_global = 0; },
      [](ibv_qp_attr& a) { a.ah_attr.port_num = 2; },
      [](ibv_qp_attr& a) { a.ah_attr.grh.sgid_index = 1; },
      [](ibv_qp_attr& a) { a.ah_attr.grh.dgid.raw[0] = 0x20; },
      [](ibv_qp_attr& a) { a.ah_attr.grh.dgid.raw[12] = 239; },
      [](ibv_qp_attr& a) { a.path_mtu = IBV_MTU_2048; },
      [](ibv_qp_attr& a) { a.max_dest_rd_atomic = 17; },
      [](ibv_qp_attr& a) { a.min_rnr_timer = 32; },
  };
  const ibv_qp_attr good = wanted_;
  for (const auto& spoil : spoilers) {
    wanted_ = good;
    spoil(wanted_);
    EXPECT_FALSE(allows(IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR, mask)) << &spoil - spoilers.data();
  }
}

TEST(States, WidePsnsAreMasked) {
  Connection link({.psn = 0xab123456});
  EXPECT_EQ(link.a.qp->query().sq_psn, 0x123456);
  EXPECT_EQ(link.a.qp->query().rq_psn, 0x123456);
}

TEST(States, ErrorFlushesWhatIsQueuedAndWhatIsPostedLater) {
  Connection link;
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 2; ++i) {
      link.a.post({.flags = 0});
      link.a.post_receive(0, 8);
    }
    link.first.transmit();
    if (round == 0) link.a.move_to(IBV_QPS_ERR);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kFlushed, kFlushed));
    EXPECT_THAT(link.a.receive_cq.statuses(), ElementsAre(kFlushed, kFlushed));
  }
}

TEST(States, ResetDiscardsWorkInSilenceAndTheQueuePairWorksAgain) {
  Connection link;
  link.a.post_send(8);
  link.a.post_receive(0, 8);
  link.run_for(1ms);
  link.a.move_to(IBV_QPS_RESET);
  link.run();
  EXPECT_THAT(link.a.send_cq.poll(), IsEmpty());
  EXPECT_THAT(link.a.receive_cq.poll(), IsEmpty());

  link.a.connect(link.b);
  link.b.post_receive(0, 16);
  link.a.post_send(16);
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_EQ(link.b.receive_cq.poll().at(0).byte_length, 16);
}

/// The responder's QP is destroyed, or else reset, before its port has had room for any reply.
class ResponderGoes : public testing::TestWithParam<bool> {
 protected:
  Statuses statuses_at_requester() {
    link_.second.receive(link_.first.transmit());
    if (GetParam()) {
      link_.b.qp.reset();
    } else {
      link_.b.move_to(IBV_QPS_RESET);
    }
    while (link_.second.engine.has_work()) link_.first.receive(link_.second.transmit_burst(1));
    link_.run();
    return link_.a.send_cq.statuses();
  }

  Connection link_;
};

INSTANTIATE_TEST_SUITE_P(States, ResponderGoes, testing::Bool());

TEST_P(ResponderGoes, ADeliveredMessageSucceeds) {
  link_.b.post_receive(0, 64);
  link_.a.post_send(8);
  EXPECT_THAT(statuses_at_requester(), ElementsAre(kSuccess));
  EXPECT_EQ(link_.first.count(Counter::kAckTimeout), 0);
}

TEST_P(ResponderGoes, AtomicsThatWereCarriedOutReturnTheirResults) {
  constexpr uint64_t kWord = 4096;
  const uint64_t original = link_.b.memory().word(kWord);
  link_.b.post_receive(0, 64);
  link_.b.post_receive(0, 64);
  link_.a.post_send(8);
  link_.a.post({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                .list = {link_.first.sge(64, 8)},
                .remote = kWord,
                .swap_or_add = 1});
  link_.a.post({.opcode = IBV_WR_ATOMIC_WRITE, .list = {link_.first.sge(0, 8)}, .remote = 128});
  link_.a.post_send(8);
  EXPECT_EQ(statuses_at_requester(), Statuses(4, kSuccess));
  EXPECT_EQ(link_.a.memory().word(64), original);
}

TEST_P(ResponderGoes, AReadFailsButNotTheMessageBeforeIt) {
  link_.b.post_receive(0, 64);
  link_.b.post_receive(0, 64);
  link_.a.post_send(8);
  link_.a.post({.opcode = IBV_WR_RDMA_READ, .list = {link_.first.sge(64, 8)}});
  link_.a.post_send(8);
  EXPECT_THAT(statuses_at_requester(), ElementsAre(kSuccess, IBV_WC_RETRY_EXC_ERR, kFlushed));
}

TEST_P(ResponderGoes, ARefusedRequestFailsForItsOwnReason) {
  link_.a.post({.opcode = IBV_WR_RDMA_WRITE, .list = {link_.first.sge(0, 8)}, .rkey = 0});
  EXPECT_THAT(statuses_at_requester(), ElementsAre(IBV_WC_REM_ACCESS_ERR));
}

TEST(States, OnlyTheFirstPacketInRtrRaisesCommEst) {
  Connection link({.state = IBV_QPS_RTR});
  for (const uint32_t psn : {1000, 1001}) {
    EXPECT_EQ(acks_in(link.second.answer({link.a.craft({Code::kWriteOnly, psn})})),
              (Acks{{psn, 0x1f}}));
    EXPECT_THAT(link.b.events->types, ElementsAre(IBV_EVENT_COMM_EST));
  }
}

TEST(States, SqdFinishesWhatWasBegunAndHoldsTheRest) {
  Connection link;
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 200 * kMtu)}});
  link.a.post({IBV_WR_RDMA_WRITE});
  link.run_for(1us);
  link.a.move_to(IBV_QPS_SQD, {.en_sqd_async_notify = 1}, IBV_QP_EN_SQD_ASYNC_NOTIFY);
  EXPECT_EQ(link.a.qp->query().sq_draining, 1);
  EXPECT_THAT(link.a.events->types, IsEmpty());
  link.run();
  EXPECT_EQ(link.a.qp->query().sq_draining, 0);
  EXPECT_THAT(link.a.events->types, ElementsAre(IBV_EVENT_SQ_DRAINED));
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));

  link.a.move_to(IBV_QPS_RTS);
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  link.a.move_to(IBV_QPS_SQD);
  EXPECT_EQ(link.a.events->types.size(), 1) << "this drain did not ask for an event";
}

TEST(States, SqeFlushesSendsKeepsReceivingAndLeadsBackToRts) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    Connection link({.type = type});
    link.a.post_receive(0, 64);
    link.b.post_receive(0, 64);
    link.a.post({.list = {{0, 8, 0}}});
    link.run();
    link.a.post_send(8);
    link.b.post_send(8);
    link.run();
    EXPECT_EQ(link.a.state(), IBV_QPS_SQE);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_LOC_PROT_ERR, kFlushed));
    EXPECT_THAT(link.a.receive_cq.statuses(), ElementsAre(kSuccess));

    link.a.move_to(IBV_QPS_RTS);
    link.a.post_send(8);
    link.run();
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
    EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
  }
}

TEST(States, ASendThatFailsDuringADrainEndsIt) {
  Connection link({.type = IBV_QPT_UC});
  link.a.post({.list = {link.first.sge(0, 2 * kMtu), {0, 8, 0}}});
  Data buffer(2 * kMtu);
  uint8_t* const start = buffer.data();
  transport::TxBatch one_frame({&start, 1});
  link.first.engine.poll_transmit(one_frame);
  link.a.move_to(IBV_QPS_SQD);
  EXPECT_EQ(link.a.qp->query().sq_draining, 1);
  link.run();
  EXPECT_EQ(link.a.state(), IBV_QPS_SQE);
  EXPECT_EQ(link.a.qp->query().sq_draining, 0);
}

TEST(Srq, TheLimitFiresOnceWhenTheCountFallsBelowIt) {
  Connection link({.uses_srq = true});
  Receives& srq = *link.b.receives;
  for (int i = 0; i < 5; ++i) link.b.post_receive(0, 8);
  srq.queue->modify(std::nullopt, 3);
  for (int left = 4; left >= 0; --left) {
    link.a.post_send(8);
    link.run();
    EXPECT_EQ(srq.events->types, std::vector(left < 3 ? 1 : 0, IBV_EVENT_SRQ_LIMIT_REACHED));
    EXPECT_EQ(srq.queue->attributes().srq_limit, left < 3 ? 0 : 3);
  }
}

TEST(Srq, AQueuePairInErrorLeavesEveryReceiveToTheOthers) {
  Connection link({.uses_srq = true});
  Endpoint c(link.first, {});
  Endpoint d(link.second, {}, link.b.receives);
  c.connect(d);
  d.connect(c);
  for (int i = 0; i < 8; ++i) link.b.post_receive(0, 8);
  link.b.move_to(IBV_QPS_ERR);
  link.b.move_to(IBV_QPS_ERR);
  for (int i = 0; i < 8; ++i) c.post_send(8);
  link.run();
  EXPECT_THAT(link.b.events->types, ElementsAre(IBV_EVENT_QP_LAST_WQE_REACHED));
  EXPECT_THAT(d.events->types, IsEmpty());
  EXPECT_THAT(link.b.receive_cq.poll(), IsEmpty());
  EXPECT_EQ(d.receive_cq.statuses(), Statuses(8, kSuccess));
}

TEST(Srq, AHalfFilledReceiveIsFlushedWithItsQueuePair) {
  Connection link({.uses_srq = true});
  link.b.post_receive(0, 4096);
  link.b.post_receive(0, 4096);
  link.second.receive({link.a.craft({Code::kSendFirst, 1000, Data(kMtu)})});
  link.b.move_to(IBV_QPS_ERR);
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kFlushed));
}

TEST(Srq, AnXrcRequestForAnSrqOfAnotherDomainIsInvalid) {
  Connection link({.type = IBV_QPT_XRC_SEND});
  Endpoint stranger(link.second, link.b.options);
  stranger.post_receive(0, 8);
  link.a.post({.tamper = [&](abi::SendHeader& entry) {
    entry.control.srq_number = stranger.receives->queue->number();
  }});
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_REM_INV_REQ_ERR));
  EXPECT_THAT(stranger.receive_cq.poll(), IsEmpty());
}

TEST(Cq, AnOverrunRaisesOneErrorKeepsTheOldEntriesAndStopsTheQueuePair) {
  Connection link({.cq_entries = 4});
  for (int i = 0; i < 4; ++i) link.a.post({IBV_WR_RDMA_WRITE});
  link.run();
  EXPECT_THAT(link.a.send_cq.events->types, IsEmpty());
  for (int i = 0; i < 2; ++i) link.a.post({IBV_WR_RDMA_WRITE});
  link.run();
  EXPECT_THAT(link.a.send_cq.events->types, ElementsAre(IBV_EVENT_CQ_ERR));
  EXPECT_THAT(link.a.events->types, ElementsAre(IBV_EVENT_QP_FATAL));
  EXPECT_EQ(link.a.state(), IBV_QPS_ERR);
  EXPECT_EQ(link.a.send_cq.statuses(), Statuses(4, kSuccess));
}

class Arm : public testing::Test {
 protected:
  void deliver(unsigned flags = 0) {
    link_.b.post_receive(0, 8);
    link_.a.post({.flags = flags});
    link_.run();
  }
  size_t take_events() { return std::exchange(cq_.channel->types, {}).size(); }

  Connection link_;
  Cq& cq_ = link_.b.receive_cq;
};

TEST_F(Arm, EachArmingGivesOneEvent) {
  cq_.arm(Arming::kAny);
  EXPECT_EQ(take_events(), 0);
  deliver();
  EXPECT_EQ(take_events(), 1);
  deliver();
  EXPECT_EQ(take_events(), 0);
}

TEST_F(Arm, AnEntryThatWasNotPolledFiresAtOnce) {
  deliver();
  cq_.arm(Arming::kAny);
  EXPECT_EQ(take_events(), 1);
  cq_.poll();
  cq_.arm(Arming::kAny);
  EXPECT_EQ(take_events(), 0);
}

TEST_F(Arm, SolicitedOnlyWaitsForTheFlagOrAnError) {
  cq_.arm(Arming::kSolicited);
  deliver();
  EXPECT_EQ(take_events(), 0);
  deliver(IBV_SEND_SOLICITED);
  EXPECT_EQ(take_events(), 1);

  cq_.poll();
  cq_.arm(Arming::kSolicited);
  deliver();
  EXPECT_EQ(take_events(), 0);
  link_.b.post_receive(0, 8);
  link_.b.move_to(IBV_QPS_ERR);
  EXPECT_EQ(take_events(), 1);
}

}  // namespace
}  // namespace urnic::test
