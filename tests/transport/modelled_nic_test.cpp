// How an engine sends when its link is modelled.

#include "fabric.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;

fabric::Topology lossless_switch(unsigned hosts, double gbps) {
  return {{{.name = "switch0",
            .hosts = host_names(0, hosts),
            .host_link = {gbps},
            .pfc = wire::kAllPriorities}}};
}

TEST(ModelledNic, SendsDatagramsAtItsLinksRate) {
  constexpr unsigned kMessages = 400;
  Fabric fabric(lossless_switch(2, 10));
  Endpoint a(fabric.host(0), {.type = IBV_QPT_UD});
  Endpoint b(fabric.host(1), {.type = IBV_QPT_UD});
  a.connect(b);
  b.connect(a);
  for (unsigned i = 0; i < kMessages; ++i) a.post_send(kMtu);
  fabric.run_for(1ms);
  constexpr uint32_t kBytesOnWire = kMtu + 14 + 20 + 8 + 12 + 8 + 4 + 24;
  constexpr double kExpectedNs = kMessages * 8.0 * kBytesOnWire / 10;
  EXPECT_NEAR(a.send_cq.poll().at(kMessages - 1).timestamp, kExpectedNs, 0.02 * kExpectedNs);
  EXPECT_EQ(fabric.counters_of("host1:switch0").rx_packets, kMessages);
}

TEST(ModelledNic, APauseOfOnePriorityHoldsUpNoQueuePairOfAnother) {
  Fabric fabric(lossless_switch(3, 100));
  fabric.network().set_link_fault(0, {.rate_gbps = 1});
  fabric.add_flow(2, 0, IBV_WR_RDMA_WRITE, 64 * kMtu);
  fabric.add_flow(2, 1, IBV_WR_RDMA_WRITE, 64 * kMtu, {.traffic_class = 3 << 5});
  fabric.run_for(100us);
  EXPECT_GT(fabric.run_for(200us).flow_gbps.back(), 85);
  EXPECT_GT(fabric.counters_of("host2:switch0").paused_ns, 200'000);
  EXPECT_EQ(fabric.count(Counter::kResentPackets), 0);
}

TEST(ModelledNic, SendsNothingTwiceThoughItsPeerTakesLongerThanTheTimeoutToAnswerEveryRead) {
  Fabric fabric(lossless_switch(2, 0.1));
  std::vector<Fabric::Flow*> flows(64);
  for (Fabric::Flow*& flow : flows) {
    flow = &fabric.add_flow(0, 1, IBV_WR_RDMA_READ, 8 * kMtu, {.timeout = 10, .retry_cnt = 1});
    flow->depth = 2;
  }
  EXPECT_GT(fabric.run_for(100ms).gbps, 0.07);
  EXPECT_EQ(fabric.count(Counter::kResentPackets), 0);

  // A QP whose peer has gone still finds that out beside the others.
  Endpoint lone(fabric.host(0), {.timeout = 10, .retry_cnt = 1});
  Endpoint gone(fabric.host(1), {});
  lone.connect(gone);
  lone.post({IBV_WR_RDMA_WRITE});
  fabric.run_for(250ms);
  EXPECT_THAT(lone.send_cq.statuses(), ElementsAre(IBV_WC_RETRY_EXC_ERR));
}

TEST(ModelledNic, SendsNothingTwiceThoughPausesMakeItsAcksVeryLate) {
  Fabric fabric(lossless_switch(5, 100));
  for (size_t i = 1; i <= 4; ++i) fabric.add_flow(i, 0, IBV_WR_RDMA_WRITE, 64 * kMtu);
  fabric.run_for(100us);
  fabric.network().set_link_fault(0, {.rate_gbps = 0.5});
  fabric.run_for(40ms);
  EXPECT_GT(fabric.network().history().flows.at(0).max_latency, 10ms);
  EXPECT_EQ(fabric.count(Counter::kResentPackets), 0);
}

}  // namespace
}  // namespace urnic::test
