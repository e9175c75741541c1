// The send windows, sharing between queue pairs, and the repair of losses that draw no NAK.

#include "fabric.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr transport::CongestionSettings kWindowsAlone{
    transport::CongestionSettings::Algorithm::kOff};

class Window : public testing::TestWithParam<ibv_wr_opcode> {
 protected:
  /// A flow whose data goes from host 1 to host 0.
  static Fabric::Flow& add_flow(Fabric& fabric, uint32_t length) {
    const bool reads = GetParam() == IBV_WR_RDMA_READ;
    return fabric.add_flow(reads ? 0 : 1, reads ? 1 : 0, GetParam(), length);
  }
};

TEST_P(Window, SixtyFourQueuePairsShareASlowPortAndDoNotOverrunItsRing) {
  Fabric fabric(SwitchOptions{.congestion = kWindowsAlone, .bottleneck_gbps = 2});
  for (int i = 0; i < 64; ++i) add_flow(fabric, 32 * kMtu);
  const Fabric::Report report = fabric.run_for(100ms);
  EXPECT_EQ(report.overflows, 0);
  EXPECT_GE(report.gbps, 0.9 * 2);
  EXPECT_GE(report.fairness, 0.99);
  EXPECT_EQ(fabric.count(Counter::kDuplicateRequest), 0);
}

TEST_P(Window, HoldsForMessagesAsLargeAsTheRing) {
  Fabric fabric(SwitchOptions{.congestion = kWindowsAlone, .bottleneck_gbps = 2});
  for (int i = 0; i < 8; ++i) add_flow(fabric, 1024 * kMtu);
  const Fabric::Report report = fabric.run_for(50ms);
  EXPECT_EQ(report.overflows, 0);
  EXPECT_GT(report.gbps, 1);
}

TEST_P(Window, ShrinksToFitASmallRing) {
  Fabric fabric(
      SwitchOptions{.congestion = kWindowsAlone, .bottleneck_gbps = 2, .queue_frames = 200});
  for (int i = 0; i < 16; ++i) add_flow(fabric, 32 * kMtu);
  EXPECT_GE(fabric.run_for(100ms).gbps, 0.7 * 2);
  EXPECT_EQ(fabric.count(Counter::kAckTimeout), 0);
}

TEST_P(Window, OneLossInAThousandCostsLittle) {
  const auto gbps_at = [](double loss) {
    Fabric fabric(SwitchOptions{.congestion = kWindowsAlone, .bottleneck_gbps = 5, .loss = loss});
    add_flow(fabric, 64 * kMtu);
    return fabric.run_for(100ms).gbps;
  };
  const double lossless = gbps_at(0);
  const double lossy = gbps_at(0.001);
  EXPECT_GE(lossless, 0.9 * 5);
  EXPECT_GE(lossy, 0.7 * lossless);
  EXPECT_LT(lossy, lossless);
}

TEST_P(Window, BusyQueuePairsDoNotStarveAQuietOne) {
  for (const int busy : {1, 8}) {
    Fabric fabric(SwitchOptions{.congestion = kWindowsAlone, .bottleneck_gbps = 5});
    for (int i = 0; i < busy; ++i) add_flow(fabric, 1024 * kMtu);
    Fabric::Flow& quiet = add_flow(fabric, 8);
    quiet.depth = 1;
    fabric.run_for(30ms);
    // Each message waits for at most a full window and one turn of each rival: under 3 ms.
    EXPECT_GE(quiet.bytes / 8, 10);
  }
}

INSTANTIATE_TEST_SUITE_P(Of, Window, testing::Values(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ),
                         [](const auto& info) {
                           return info.param == IBV_WR_RDMA_READ ? "Reads" : "Writes";
                         });

/// Enough queue pairs beside `a` and `b` to fill their shared window, each with a long SEND.
struct Crowd {
  Crowd(Connection& link, const Options& options) {
    for (int i = 0; i < 8; ++i) {
      Endpoint& sender = senders.emplace_back(link.first, options);
      Endpoint& receiver = receivers.emplace_back(link.second, options);
      sender.connect(receiver);
      receiver.connect(sender);
      sender.post_send(200 * kMtu);
    }
  }
  void kill_receivers() {
    for (Endpoint& receiver : receivers) receiver.move_to(IBV_QPS_RESET);
  }

  std::deque<Endpoint> senders;
  std::deque<Endpoint> receivers;
};

void expect_a_write_within(Connection& link, Time limit) {
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 200 * kMtu)}});
  link.run_for(limit);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
}

TEST(SharedWindow, IsNotHeldByQueuePairsWhosePeersAreDead) {
  for (const uint8_t timeout : {0, 14}) {
    Connection link;
    Crowd crowd(link, {.timeout = timeout});
    crowd.kill_receivers();
    link.run_for(1ms);
    expect_a_write_within(link, 35ms);
    for (int i = 0; i < 20; ++i) expect_a_write_within(link, 10ms);
  }
}

TEST(SharedWindow, IsNotHeldByQueuePairsWhosePeersHaveNoReceives) {
  Connection link;
  const Crowd crowd(link, {.min_rnr_timer = 12});
  for (int i = 0; i < 10; ++i) expect_a_write_within(link, 200us);
  EXPECT_GT(link.first.count(Counter::kRnrNakReceived), 8);
}

TEST(SharedWindow, IsGivenBackByQueuePairsThatFailAreResetOrAreDestroyed) {
  for (const ibv_qp_state end : {IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_UNKNOWN}) {
    Connection link;
    Crowd crowd(link, {});
    EXPECT_EQ(link.first.transmit().size(), transport::SendWindow::kMaxPackets);
    link.a.post({IBV_WR_RDMA_WRITE});
    EXPECT_THAT(link.first.transmit(), IsEmpty());
    if (end == IBV_QPS_UNKNOWN) crowd.senders.clear();
    for (Endpoint& sender : crowd.senders) sender.move_to(end);
    EXPECT_EQ(link.first.transmit().size(), 1);
  }
}

TEST(SharedWindow, ADeadHostHoldsUpNoOtherHost) {
  Connection link;
  const Crowd crowd(link, {});
  link.first.transmit();
  Host third(3, 4096);
  Endpoint c(link.first, {});
  Endpoint d(third, {});
  c.connect(d);
  c.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 100 * kMtu)}});
  EXPECT_EQ(link.first.transmit().size(), 100);
}

/// Has the path lose a packet that a NAK reports, and then measures its round trip.
void make_path_lossy(Connection& link) {
  link.drops = [is_first = true](const Frame&) mutable { return std::exchange(is_first, false); };
  for (int i = 0; i < 3; ++i) {
    link.a.post({IBV_WR_RDMA_WRITE});
    if (i != 0) link.run_for(1ms);
  }
  ASSERT_EQ(link.a.send_cq.statuses(), Statuses(3, kSuccess));
  ASSERT_EQ(link.first.count(Counter::kSequenceNakReceived), 1);
}

/// The frames that a WRITE takes if its ACK comes just before its timeout.
size_t frames_for_a_write_whose_ack_is_late(Connection& link) {
  link.first.sent.clear();
  link.a.post({IBV_WR_RDMA_WRITE});
  const Frames request = link.first.transmit();
  link.drops = [](const Frame&) { return true; };
  link.run_for(transport::ack_timeout(14) - 1us);
  link.first.receive(link.second.answer(request));
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  return link.first.sent.size();
}

TEST(Probe, NoneIsSentUnlessThePathHasLostAPacketLately) {
  Connection link;
  link.a.post({IBV_WR_RDMA_WRITE});
  link.run_for(1ms);
  link.a.send_cq.poll();
  EXPECT_EQ(frames_for_a_write_whose_ack_is_late(link), 1);
  make_path_lossy(link);
  EXPECT_GT(frames_for_a_write_whose_ack_is_late(link), 1);
  link.run_for(transport::SendWindow::kLossMemory);
  EXPECT_EQ(frames_for_a_write_whose_ack_is_late(link), 1);
}

TEST(Probe, OnALossyPathAnyOneOrTwoLostFramesAreRepairedLongBeforeTheTimeout) {
  constexpr uint32_t kLength = 5 * kMtu;
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    for (int pair = 0; pair < 12 * 12; ++pair) {
      SCOPED_TRACE(testing::Message() << opcode << " loses " << pair / 12 << ", " << pair % 12);
      Connection link({.memory_bytes = kLength});
      make_path_lossy(link);
      int frame = -1;
      link.drops = [&](const Frame&) { return ++frame == pair / 12 || frame == pair % 12; };
      link.a.post({opcode, {link.first.sge(0, kLength)}});
      link.run_for(5ms);
      ASSERT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
      EXPECT_TRUE(same_bytes(link.a.memory().bytes, link.b.memory().bytes));
    }
  }
}

TEST(Probe, APeerThatDiesStillGetsEveryRetryAndItsWholeTime) {
  Connection link({.retry_cnt = 2});
  make_path_lossy(link);
  link.drops = [](const Frame&) { return true; };
  link.a.post({IBV_WR_RDMA_WRITE});
  link.run_for(3 * transport::ack_timeout(14) - 1ns);
  EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
  link.run_for(1ns);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_RETRY_EXC_ERR));
  EXPECT_EQ(link.first.count(Counter::kLossProbe), 4);
}

TEST(Probe, ManyQueuePairsDoNotFloodAPeerThatIsAway) {
  Fabric fabric(SwitchOptions{.congestion = kWindowsAlone});
  std::vector<Fabric::Flow*> flows(40);
  for (Fabric::Flow*& flow : flows) flow = &fabric.add_flow(1, 0, IBV_WR_RDMA_WRITE, 8);
  for (const double loss : {0.01, 0.0}) {
    fabric.network().set_link_fault(0, {.loss = loss});
    fabric.run_for(5ms);
  }
  const uint64_t earlier_probes = fabric.count(Counter::kLossProbe);
  for (Fabric::Flow* flow : flows) flow->responder.move_to(IBV_QPS_RESET);
  fabric.run_for(15ms);
  EXPECT_EQ(fabric.count(Counter::kLossProbe) - earlier_probes, 64);
}

TEST(Probe, ANeedlessOneForAReadDoesNotFailAPeerThatHasSinceGivenUpTheKey) {
  Connection link;
  const Frame read = link.a.craft({.code = Code::kReadRequest, .length = 8});
  link.second.answer({read});
  link.second.receive({read, link.a.craft({Code::kWriteOnly, kFirstPsn + 1})});
  link.second.keys.clear();
  EXPECT_EQ(acks_in(link.second.transmit()), (Acks{{kFirstPsn + 1, 0x1f}}));
  EXPECT_EQ(link.b.state(), IBV_QPS_RTS);
}

TEST(LongRead, IsAskedForInPartsWithinMaxRdAtomic) {
  Connection link({.max_rd_atomic = 1, .max_dest_rd_atomic = 1, .memory_bytes = 300 * kMtu});
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 300 * kMtu)}});
  link.run();
  std::vector<uint32_t> lengths;
  for (const Frame& frame : link.first.sent) lengths.push_back(frame.packet().reth().length.get());
  EXPECT_THAT(lengths, ElementsAre(128 * kMtu, 128 * kMtu, 44 * kMtu));
  EXPECT_EQ(link.first.sent[1].sent_at, 10us);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_TRUE(same_bytes(link.a.memory().bytes, link.b.memory().bytes));
}

}  // namespace
}  // namespace urnic::test
