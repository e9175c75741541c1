// What a fabric remembers of its ports and flows.

#include "rig.h"

namespace urnic::test {
namespace {

using fabric::History;
using testing::ElementsAre;

TEST(History, AddsUpToTheCountersAndStaysSmallHoweverLongTheRun) {
  fabric::Topology topology = fabric::single_switch({"host0", "host1", "host2"});
  topology.switches[0].buffer_bytes = 200'000;
  topology.switches[0].ecn = {1000, 2000, 1};
  Rig rig(topology);
  rig.set_link_fault("switch0:host0", {.rate_gbps = 0.02, .loss = 0.1});
  for (int burst = 0; burst < 30; ++burst) {
    for (const NodeId nic : {1, 2}) rig.send(nic, send_to(mac_of(0), {.traffic_class = 2}), 100);
    rig.run_for(burst % 2 == 0 ? 1h : 12345us);
  }

  const History history = rig.network.history();
  // The slow link is busy for 2.6 s in all, and the idle hours take no samples.
  EXPECT_EQ(history.step, 40us);
  size_t samples = 0;
  const fabric::Status status = rig.network.status();
  for (fabric::PortId port = 0; port < status.ports.size(); ++port) {
    samples += history.ports[port].size();
    fabric::PortSample sum;
    for (const fabric::PortSample& sample : history.ports[port]) {
      EXPECT_LE(std::max(sample.tx_busy_ns, sample.paused_ns), history.step.count());
      EXPECT_TRUE(&sample == history.ports[port].data() || sample.step > sum.step);
      sum = {sample.step,
             sum.tx_bytes + sample.tx_bytes,
             sum.tx_busy_ns + sample.tx_busy_ns,
             std::max(sum.peak_queue_bytes, sample.peak_queue_bytes),
             sum.ecn_marked + sample.ecn_marked,
             sum.tx_pause_frames + sample.tx_pause_frames,
             sum.paused_ns + sample.paused_ns,
             sum.drops + sample.drops};
    }
    const PortCounters& all = status.ports[port].counters;
    EXPECT_THAT(sum, testing::FieldsAre(sum.step, all.tx_bytes, all.tx_busy_ns,
                                        status.ports[port].peak_queue_bytes, all.ecn_marked,
                                        all.tx_pause_frames, all.paused_ns, all.drops()));
  }
  EXPECT_LE(samples, History::kSamplesToDouble);
  ASSERT_EQ(history.flows.size(), 2);
  uint64_t bytes = 0;
  for (const fabric::Flow& flow : history.flows) {
    for (const fabric::FlowSample& sample : flow.samples) bytes += sample.bytes;
  }
  EXPECT_EQ(bytes, 1000 * rig.arrived[0].size());
  EXPECT_EQ(history.flows[0].dropped + history.flows[1].dropped,
            rig.counters("switch0:host0").drops());
}

TEST(History, KeepsItsShortStepsThroughManyLoneMessages) {
  Rig rig(leaf_spine(2, 1));
  for (int message = 0; message < 20'000; ++message) {
    rig.send(0, send_to(mac_of(3), {.payload_bytes = 4}));
    rig.run_for(1ms);
  }
  EXPECT_EQ(rig.network.history().step, 10us);
}

TEST(History, HasAFlowsLatencyAndEachPathThatItTook) {
  Rig rig(leaf_spine(2, 2));
  const auto send_one = [&] {
    rig.send(0, send_to(mac_of(3), {.payload_bytes = 1168}));
    rig.run_for(1ms);
  };
  rig.set_switch_fault("spine1", {.is_down = true});
  send_one();
  rig.set_switch_fault("spine1", {.added_delay = 1us});
  rig.set_switch_fault("spine0", {.is_down = true});
  send_one();

  const History history = rig.network.history();
  const fabric::Flow& flow = history.flows.at(0);
  EXPECT_EQ(flow.min_latency, 4 * 1100ns);
  EXPECT_EQ(flow.max_latency, 4 * 1100ns + 2us);
  const auto through = [&](const std::string& spine) {
    return ElementsAre(rig.port("host0:leaf0"), rig.port("leaf0:" + spine),
                       rig.port(spine + ":leaf1"), rig.port("leaf1:host3"));
  };
  EXPECT_THAT(flow.paths, ElementsAre(through("spine0"), through("spine1")));
  EXPECT_EQ(history.faults.size(), 3);
  EXPECT_EQ(rig.network.time_busy(), flow.total_latency);
}

TEST(History, SumsTheFlowsBeyondItsLimitForEachPairOfNics) {
  Rig rig(leaf_spine(1, 0));
  for (uint32_t qp = 1; qp <= History::kMaxFlows + 11; ++qp) {
    rig.send(0, send_to(mac_of(1), {.payload_bytes = 4, .qp = qp}));
  }
  rig.run_for(1ms);
  const History history = rig.network.history();
  ASSERT_EQ(history.flows.size(), History::kMaxFlows + 1);
  EXPECT_EQ(history.flows.front().qp, 2);
  EXPECT_EQ(history.flows.back().qp, std::nullopt);
  EXPECT_EQ(history.flows.back().packets, 10);
}

}  // namespace
}  // namespace urnic::test
