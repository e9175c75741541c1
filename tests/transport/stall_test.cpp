// While one program's copy waits for a page, the engine serves the others, and afterwards only the
// delay shows. A copy here plays the thread that takes over, by driving the engine from within.

#include "transport/harness.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// A connection of a slow program, beside one of another program on the same two hosts.
struct TwoPrograms : Connection {
  explicit TwoPrograms(ibv_qp_type type = IBV_QPT_RC) : Connection({.type = type}) {
    for (Endpoint* end : {&a, &b})
      end->qp->set_memory_hold(std::make_shared<transport::MemoryHold>());
    other_a.connect(other_b);
    other_b.connect(other_a);
  }

  /// Suspends the burst at the host's next copy, for as long as `meanwhile` takes.
  static void stall_next_copy(Host& host, const std::function<void()>& meanwhile) {
    host.memory->before_next_copy = [&host, meanwhile] {
      transport::Engine::Burst burst = host.engine.suspend_burst();
      meanwhile();
      host.engine.resume_burst(std::move(burst));
    };
  }

  void expect_other_program_to_get_through() {
    other_a.post({IBV_WR_RDMA_WRITE, {first.sge(kOtherAddress, 8)}, kOtherAddress});
    run_for(1ms);
    EXPECT_THAT(other_a.send_cq.statuses(), ElementsAre(kSuccess));
  }

  static constexpr uint64_t kOtherAddress = 1U << 16;
  Endpoint other_a{first, {}};
  Endpoint other_b{second, {}};
};

TEST(Stall, NothingIsAcknowledgedOrCompletedBeforeItsBytesHaveLanded) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_XRC_SEND}) {
    TwoPrograms link(type);
    link.b.post_receive(0, kMtu);
    link.b.post_receive(kMtu, kMtu);
    link.a.post_send(kMtu);
    TwoPrograms::stall_next_copy(link.second, [&] {
      EXPECT_EQ(link.second.engine.stalled_xrc_domains().size(), type == IBV_QPT_XRC_SEND ? 1 : 0);
      link.a.post({.list = {link.first.sge(kMtu, kMtu)}});
      link.expect_other_program_to_get_through();
      EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
      EXPECT_THAT(link.b.receive_cq.statuses(), IsEmpty());
    });
    link.second.receive(link.first.transmit());
    link.run_for(1ms);

    EXPECT_EQ(link.second.count(Counter::kDmaStalls), 1);
    EXPECT_EQ(link.second.count(Counter::kOutOfSequence), 0);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, kSuccess));
    EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess, kSuccess));
    EXPECT_TRUE(same_bytes(link.b.memory().read(0, 2 * kMtu), link.a.memory().read(0, 2 * kMtu)));
  }
}

TEST(Stall, ASenderSpendsNoRetryOnItsOwnPage) {
  TwoPrograms link;
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 3 * kMtu)}});
  TwoPrograms::stall_next_copy(link.first, [&] {
    link.run();
    link.expect_other_program_to_get_through();
  });
  link.first.receive(link.second.answer(link.first.transmit()));

  EXPECT_EQ(link.first.count(Counter::kAckTimeout), 0);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_TRUE(same_bytes(link.b.memory().read(0, 3 * kMtu), link.a.memory().read(0, 3 * kMtu)));
}

TEST(Stall, AnAtomicThatIsResentMeanwhileTakesEffectOnce) {
  TwoPrograms link;
  const uint64_t before = link.b.memory().word(0);
  link.a.post(
      {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .list = {link.first.sge(0, 8)}, .swap_or_add = 1});
  TwoPrograms::stall_next_copy(link.second, [&] { link.run_for(2 * transport::ack_timeout(14)); });
  link.second.receive(link.first.transmit());
  link.run();

  EXPECT_GT(link.second.count(Counter::kDuplicateRequest), 0);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_EQ(link.a.memory().word(0), before);
  EXPECT_EQ(link.b.memory().word(0), before + 1);
}

TEST(Stall, AFrameThatArrivesDuringTheDeliveryOfKeptFramesIsDeliveredToo) {
  TwoPrograms link;
  link.b.post_receive(0, kMtu);
  link.b.post_receive(kMtu, kMtu);
  link.b.qp->memory_hold().begin(link.second.engine);
  link.a.post_send(kMtu);
  link.second.receive(link.first.transmit());
  link.b.qp->memory_hold().end(link.second.engine);

  TwoPrograms::stall_next_copy(link.second, [&] {
    link.a.post({.list = {link.first.sge(kMtu, kMtu)}});
    link.second.receive(link.first.transmit());
  });
  link.second.engine.deliver_kept_frames();

  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess, kSuccess));
}

TEST(Stall, ABatchHasTheFramesOfOneProgram) {
  TwoPrograms link;
  link.first.transmit();
  link.a.post_send(8);
  link.other_a.post_send(8);
  EXPECT_EQ(link.first.transmit_burst(8).size(), 1);
  EXPECT_EQ(link.first.transmit_burst(8).size(), 1);
}

}  // namespace
}  // namespace urnic::test
