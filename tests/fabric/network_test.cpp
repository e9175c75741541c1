// Links, switches and faults, with frames that no transport sends.

#include <random>

#include "rig.h"
#include "wire/icrc.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;

fabric::Topology three_hosts(wire::PrioritySet pfc, std::optional<fabric::EcnSettings> ecn = {}) {
  return {{{.name = "s",
            .hosts = {"host0", "host1", "host2"},
            .buffer_bytes = 100'000,
            .pfc = pfc,
            .ecn = ecn}}};
}

TEST(Topology, OrdersHostsByNumberAndGivesAHostANicOnEachOfItsSwitches) {
  const fabric::Topology topology{{{.name = "a", .hosts = {"host10", "host9", "gpu", "host0"}},
                                   {.name = "b", .hosts = {"gpu"}}}};
  std::vector<std::string> names;
  for (const fabric::Nic& nic : topology.nics()) names.push_back(nic.name);
  EXPECT_THAT(names, ElementsAre("host0", "gpu", "gpu_1", "host9", "host10"));
  EXPECT_TRUE(fabric::Layout(topology).find_port("b:gpu_1"));
}

TEST(Link, KeepsItsRateEvenWhereAFrameTakesLessThanANanosecond) {
  for (const double gbps : {0.001, 400.0, 1600.0}) {
    fabric::Topology topology = three_hosts(0);
    topology.switches[0].host_link = {gbps, 3us};
    Rig rig(topology);
    rig.send(1, send_to(mac_of(0), {.payload_bytes = 4}), 1000);
    rig.run_for(10s);
    ASSERT_EQ(rig.arrived[0].size(), 1000);
    EXPECT_NEAR(rig.arrived[0].back().time.count(),
                6000 + 1001 * 8.0 * (4 + kWireOverheadBytes) / gbps, 2);
  }
}

/// The priorities of the frames that wait for host 0 together, in the order of their arrival.
std::vector<int> order_of_arrival(wire::Trust trust, const std::vector<Shape>& shapes) {
  fabric::Topology topology = three_hosts(0);
  topology.switches[0].trust = trust;
  Rig rig(topology);
  rig.set_link_fault("s:host0", {.rate_gbps = 0.1});
  for (const Shape& shape : shapes) {
    rig.send(1, send_to(mac_of(0), shape));
    rig.run_for(1us);
  }
  rig.run_for(1s);
  std::vector<int> order;
  for (const Rig::Seen& seen : rig.arrived[0]) {
    order.push_back(wire::priority_of(wire::parse(seen.frame).outer, trust));
  }
  return order;
}

TEST(Priorities, SixAndSevenGoFirstAndTheOthersShareByBytes) {
  const Shape small{.payload_bytes = 440, .traffic_class = 3 << 5};
  EXPECT_THAT(order_of_arrival(wire::Trust::kDscp, {{},
                                                    {},
                                                    {},
                                                    small,
                                                    small,
                                                    small,
                                                    small,
                                                    small,
                                                    {.traffic_class = 6 << 5},
                                                    {.traffic_class = 7 << 5}}),
              ElementsAre(0, 7, 6, 3, 3, 3, 0, 3, 3, 0));
}

TEST(Priorities, ComeFromTheFieldThatTheSwitchTrusts) {
  const std::vector<Shape> shapes{{}, {.traffic_class = 6 << 5, .pcp = 1}, {.pcp = 7}};
  EXPECT_THAT(order_of_arrival(wire::Trust::kDscp, shapes), ElementsAre(0, 6, 0));
  EXPECT_THAT(order_of_arrival(wire::Trust::kPcp, shapes), ElementsAre(0, 7, 1));
}

TEST(Buffer, ALoneLossyQueueTakesHalfOfItAndTwoTakeAThirdEach) {
  for (const unsigned queues : {1, 2}) {
    Rig rig(three_hosts(0));
    for (NodeId nic = 0; nic < queues; ++nic) rig.network.set_link_fault(nic, {.rate_gbps = 0.001});
    for (unsigned i = 0; i < 200; ++i) rig.send(2, send_to(mac_of(i % queues)));
    rig.run_for(1ms);
    const fabric::PortStatus port = rig.network.status().ports[rig.port("s:host0")];
    EXPECT_NEAR(port.queue_bytes[0], 100'000.0 / (queues + 1), 2200);
    EXPECT_EQ(port.counters.drop_buffer_full,
              200 / queues - 1 - port.queue_bytes[0] / (1000 + kHeaderBytes));
  }
}

TEST(Buffer, TheSmallestTakesEveryJumboFrameWhileItIsIdle) {
  fabric::Topology topology = three_hosts(0);
  topology.switches[0].buffer_bytes = 32 << 10;
  Rig rig(topology);
  rig.send(1, send_to(mac_of(0), {.payload_bytes = 9000}), 100);
  rig.run_for(1ms);
  EXPECT_EQ(rig.arrived[0].size(), 100);
}

TEST(Ecn, MarksOnlyCapablePacketsAlongItsRampAndKeepsTheirChecksumsRight) {
  constexpr uint64_t kFrameBytes = 1000;
  for (const bool is_ipv6 : {false, true}) {
    for (const uint8_t ecn : {0, 1, 2}) {
      fabric::Topology topology = three_hosts(0, {{100 * kFrameBytes, 900 * kFrameBytes, 0.5}});
      topology.switches[0].buffer_bytes = 4 << 20;
      Rig rig(topology);
      rig.set_link_fault("s:host0", {.rate_gbps = 0.01});
      const Shape shape{is_ipv6 ? 920U : 940U, static_cast<uint8_t>(0x28 | ecn), {}, 1, 2, is_ipv6};
      rig.send(1, send_to(mac_of(0), shape), 1000);
      rig.run_for(1s);
      // The queue shrinks by one frame with each that leaves, but for the first.
      std::array<int, 10> marks{};
      for (size_t i = 0; i < 1000; ++i) {
        const wire::Headers headers = wire::parse(rig.arrived[0].at(i).frame).outer;
        ASSERT_TRUE(headers.is_roce() && wire::icrc_is_valid(headers.roce.datagram));
        ASSERT_EQ(headers.traffic_class() & ~wire::kEcnMask, 0x28);
        marks[i / 100] += headers.roce.met_congestion() ? 1 : 0;
      }
      EXPECT_NEAR(marks[0], ecn == 0 ? 0 : 98, 2);
      EXPECT_NEAR(marks[1] + marks[2] + marks[3] + marks[4], ecn == 0 ? 0 : 150, 25);
      EXPECT_NEAR(marks[5] + marks[6] + marks[7] + marks[8], ecn == 0 ? 0 : 50, 20);
      EXPECT_EQ(marks[9], 0);
    }
  }
}

TEST(Pfc, PausesWithTheStandardsFrameRenewsThatAndEndsIt) {
  Rig rig(three_hosts(wire::set_of(3)));
  rig.network.watch(rig.port("s:host1"), true);
  rig.set_link_fault("s:host0", {.rate_gbps = 0.1});
  rig.send(1, send_to(mac_of(0), {.traffic_class = 3 << 5}), 60);
  rig.run_for(1s);
  std::erase_if(rig.watched, [](const Rig::Seen& seen) { return !seen.is_sent; });
  const auto pause_frame = [](const std::string& quanta) {
    return from_hex("0180c2000001027700000003880801010008000000000000" + quanta +
                    std::string(2 * 34, '0'));
  };
  ASSERT_GT(rig.watched.size(), 3);
  EXPECT_EQ(rig.watched[0].frame, pause_frame("ffff"));
  EXPECT_EQ(rig.watched[1].frame, pause_frame("ffff"));
  EXPECT_NEAR((rig.watched[1].time - rig.watched[0].time).count(), 0xffff * 512 / 100.0 / 2, 1);
  EXPECT_EQ(rig.watched.back().frame, pause_frame("0000"));
  EXPECT_EQ(rig.arrived[0].size(), 60);
  EXPECT_EQ(rig.counters("host1:s").rx_pause_frames, rig.counters("s:host1").tx_pause_frames);
}

TEST(Pfc, ASwitchObeysAHostsPauseForItsLosslessPrioritiesUntilThatRunsOut) {
  Rig rig(three_hosts(wire::set_of(0)));
  rig.send(0, from_hex("0180c2000001020000000100880801010003"
                       "10001000" +
                       std::string(24, '0')));
  rig.run_for(2us);
  rig.send(1, send_to(mac_of(0), {.traffic_class = 1 << 5}));
  rig.send(2, send_to(mac_of(0)));
  rig.run_for(1ms);
  ASSERT_EQ(rig.arrived[0].size(), 2);
  EXPECT_LT(rig.arrived[0][0].time, 5us);
  EXPECT_GT(rig.arrived[0][1].time, 22us);
  EXPECT_NEAR(rig.counters("s:host0").paused_ns, 0x1000 * 512 / 100.0, 1);
  EXPECT_TRUE(rig.arrived[1].empty());
}

TEST(Pfc, APeerThatDoesNotObeyItLosesFramesAndCannotOverfillTheBuffer) {
  Rig rig({{{.name = "a", .hosts = {"host0"}, .buffer_bytes = 100'000, .pfc = wire::kAllPriorities},
            {.name = "b", .hosts = {"host1"}, .uplinks = {{"a"}}}}});
  rig.set_link_fault("a:host0", {.rate_gbps = 1});
  rig.send(1, send_to(mac_of(0)), 500);
  rig.run_for(1s);
  EXPECT_GT(rig.counters("a:host0").drop_buffer_full, 400);
  EXPECT_LT(rig.network.status().ports[rig.port("a:host0")].peak_queue_bytes, 100'000);
}

/// How many of 400 flows from host 0 to host 2 each spine has carried so far.
std::vector<uint64_t> spread_over_spines(Rig& rig) {
  for (uint16_t port = 0; port < 400; ++port)
    rig.send(0, send_to(mac_of(2), {.source_port = port}));
  rig.run_for(1ms);
  std::vector<uint64_t> packets;
  for (int i = 0; i < 4; ++i)
    packets.push_back(rig.counters(fmt::format("spine{}:leaf1", i)).tx_packets);
  return packets;
}

TEST(Ecmp, SpreadsSourcePortsOverTheSpinesAndKeepsEachOnOne) {
  Rig rig(leaf_spine(2, 4));
  const std::vector<uint64_t> first = spread_over_spines(rig);
  const std::vector<uint64_t> both = spread_over_spines(rig);
  for (size_t i = 0; i < first.size(); ++i) {
    EXPECT_NEAR(first[i], 100, 30);
    EXPECT_EQ(both[i], 2 * first[i]);
  }
}

TEST(Fault, RoutesLeaveWhatIsDownEvenFarAwayAndComeBack) {
  Rig rig(leaf_spine(2, 4));
  rig.set_switch_fault("spine0", {.is_down = true});
  rig.set_link_fault("leaf1:spine1", {.is_down = true});
  EXPECT_THAT(spread_over_spines(rig), ElementsAre(0, 0, testing::Gt(150), testing::Gt(150)));
  EXPECT_EQ(rig.arrived[2].size(), 400);
  rig.set_switch_fault("spine0", {});
  EXPECT_GT(spread_over_spines(rig)[0], 100);

  rig.set_switch_fault("leaf1", {.is_down = true});
  spread_over_spines(rig);
  EXPECT_EQ(rig.counters("leaf0:host0").drop_no_route, 400);
  EXPECT_FALSE(rig.network.is_up(rig.port("host2:leaf1")));
}

TEST(Fault, ThoseOfALinkAndOfItsSwitchAddUp) {
  Rig rig(three_hosts(wire::kAllPriorities));
  rig.set_link_fault("s:host0", {.rate_gbps = 10, .added_delay = 5us, .loss = 0.5});
  rig.set_switch_fault("s", {.rate_gbps = 40, .added_delay = 1us, .loss = 0.2});
  EXPECT_EQ(rig.network.status().ports[rig.port("host0:s")].link, (fabric::LinkSettings{10, 7us}));
  rig.send(1, send_to(mac_of(0), {.payload_bytes = 4}), 4000);
  rig.run_for(1s);
  EXPECT_NEAR(rig.arrived[0].size(), 4000 * 0.8 * 0.8 * 0.5, 100);
}

TEST(Fault, WhenItEndsNoFrameOfItsTimeHoldsUpAPause) {
  for (const fabric::Fault& fault : {fabric::Fault{.rate_gbps = 0.001}, {.added_delay = 50ms}}) {
    Rig rig(three_hosts(wire::kAllPriorities));
    rig.set_link_fault("s:host0", {.rate_gbps = 1});
    rig.set_link_fault("s:host1", fault);
    rig.send(2, send_to(mac_of(1)));
    rig.run_for(10us);
    rig.set_link_fault("s:host1", {});
    rig.send(1, send_to(mac_of(0)), 900);
    rig.run_for(10ms);
    EXPECT_EQ(rig.arrived[1].size(), 1);
    EXPECT_LT(rig.network.status().ports[rig.port("s:host0")].peak_queue_bytes, 100'000);
  }
}

TEST(Flood, ReachesEveryOtherNicOnceAlsoAfterAFailure) {
  Rig rig(leaf_spine(3, 2));
  for (const char* destination : {"ff:ff:ff:ff:ff:ff", "02:00:00:00:09:09"}) {
    rig.send(3, send_to(destination));
    rig.run_for(1ms);
    rig.set_link_fault("leaf2:spine0", {.is_down = true});
  }
  for (NodeId nic = 0; nic < 6; ++nic) EXPECT_EQ(rig.arrived[nic].size(), nic == 3 ? 0 : 2);
}

TEST(AnyFabric, AccountsForEveryFrameAndWithPfcDropsNoneForWantOfRoom) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](size_t limit) { return static_cast<uint32_t>(random() % limit); };
    const auto any_link = [&] { return fabric::LinkSettings{1.0 + below(400), below(20) * 500ns}; };
    const bool has_pfc = seed % 2 == 0;
    const bool has_faults = seed % 3 == 0;
    fabric::Topology topology = leaf_spine(2 + below(3), 1 + below(3));
    for (fabric::SwitchSettings& one : topology.switches) {
      one.host_link = any_link();
      for (fabric::Uplink& uplink : one.uplinks) uplink.link = any_link();
      one.buffer_bytes = 32'768 << below(4);
      one.pfc = has_pfc ? wire::kAllPriorities : 0;
    }
    Rig rig(topology);
    const size_t nics = rig.arrived.size();
    const size_t links = rig.network.layout().ports().size() / 2;
    uint64_t sent = 0;
    for (int burst = 0; burst < 40; ++burst) {
      const Shape shape{4 * below(1025),
                        static_cast<uint8_t>(below(3) * 3 << 5),
                        {},
                        static_cast<uint16_t>(random())};
      rig.send(2 + below(nics - 2), send_to(mac_of(below(2)), shape), 30);
      sent += 30;
      rig.run_for(below(4) * 1us);
      if (!has_faults) continue;
      rig.network.set_link_fault(
          below(links), {below(4) == 0, 1.0 + below(100), below(3) * 5us, 0.01 * below(3)});
    }
    for (size_t link = 0; link < links; ++link) rig.network.set_link_fault(link, {});
    rig.run_for(1s);

    EXPECT_FALSE(rig.network.has_frames());
    EXPECT_EQ(rig.network.next_event(), fabric::kNever);
    uint64_t dropped = 0;
    for (const fabric::PortStatus& port : rig.network.status().ports) {
      dropped += port.counters.drops();
      EXPECT_TRUE(!has_pfc || port.counters.drop_buffer_full == 0);
    }
    EXPECT_EQ(rig.arrived[0].size() + rig.arrived[1].size() + dropped, sent);
  }
}

}  // namespace
}  // namespace urnic::test
