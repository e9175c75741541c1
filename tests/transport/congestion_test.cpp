// ECN, CNPs and DCQCN.

#include <fmt/format.h>

#include "fabric.h"

namespace urnic::test {
namespace {

using testing::IsEmpty;

constexpr transport::CongestionSettings kControlOff{transport::CongestionSettings::Algorithm::kOff};

Frames cnps_in(Frames frames) {
  std::erase_if(frames, [](const Frame& f) { return f.packet().bth->opcode != wire::kCnpOpcode; });
  return frames;
}

/// What `b` sends when a request of `a` arrives marked.
Frames answer_to_mark(Endpoint& a, Endpoint& b) {
  a.post({IBV_WR_RDMA_WRITE});
  Frames request = a.host.transmit();
  request.at(0).mark_congestion();
  return b.host.answer(request);
}

TEST(Ecn, AMarkDrawsTheCnpThatAConnectX4Sends) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC}) {
    for (const uint8_t is_ipv6 : {0, 1}) {
      Connection link({.type = type, .gid_index = is_ipv6});
      const Frames cnps = cnps_in(answer_to_mark(link.a, link.b));
      EXPECT_EQ(link.first.sent.at(0).packet().traffic_class(), 0x02);
      ASSERT_EQ(cnps.size(), 1);
      const wire::RocePacket cnp = cnps[0].packet();
      EXPECT_EQ(cnp.traffic_class(), 0xc2);
      ASSERT_EQ(cnp.datagram.size(), is_ipv6 != 0 ? 80 : 60);
      Data expected{0x81, 0, 0xff, 0xff, 0x40, 0, 0x01, 0x00};
      ASSERT_EQ(link.a.number(), 0x100);
      expected.resize(12 + 16);
      EXPECT_THAT(cnp.datagram.last(32).first(28), testing::ElementsAreArray(expected));

      link.first.receive(cnps);
      EXPECT_EQ(link.second.count(Counter::kEcnMarked), 1);
      EXPECT_EQ(link.second.count(Counter::kCnpSent), 1);
      EXPECT_EQ(link.first.count(Counter::kCnpHandled), 1);
    }
  }
}

TEST(Ecn, CnpsKeepTheirInterval) {
  Connection link;
  for (const auto& [time, cnps] : {std::pair(0us, 1), {49us, 0}, {50us, 1}, {51us, 0}}) {
    link.second.advance_to(time);
    EXPECT_EQ(cnps_in(answer_to_mark(link.a, link.b)).size(), cnps);
  }
  EXPECT_EQ(link.second.count(Counter::kEcnMarked), 4);
}

TEST(Ecn, ACnpFromAnotherHostIsIgnored) {
  Connection link;
  Frames cnps = cnps_in(answer_to_mark(link.a, link.b));
  cnps.at(0).patch([](const auto& packet) { writable(packet.ipv4()).source[3] = 9; });
  link.first.receive(cnps);
  EXPECT_EQ(link.first.count(Counter::kCnpIgnored), 1);
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 64 * kMtu)}});
  EXPECT_EQ(link.first.transmit().size(), 64);
}

TEST(Ecn, WithControlOffNothingIsCapableAndCnpsAreNeitherSentNorObeyed) {
  Host off(1, 1U << 18, kControlOff);
  Host on(2, 1U << 18);
  Endpoint a(off, {});
  Endpoint b(on, {});
  a.connect(b);
  b.connect(a);
  EXPECT_THAT(cnps_in(answer_to_mark(b, a)), IsEmpty());
  EXPECT_EQ(off.count(Counter::kEcnMarked), 1);

  a.post({IBV_WR_RDMA_WRITE});
  Frames request = off.transmit();
  EXPECT_EQ(request.at(0).packet().traffic_class(), 0);
  request[0].patch([](const auto& packet) { writable(packet.ipv4()).tos = 3; });
  off.receive(on.answer(request));
  EXPECT_EQ(off.count(Counter::kCnpIgnored), 1);
  a.post({IBV_WR_RDMA_WRITE, {off.sge(0, 64 * kMtu)}});
  EXPECT_EQ(off.transmit().size(), 64);
}

TEST(Dcqcn, TheFirstCutHalvesTheRateThatIsReallySentAndThenPacingEnds) {
  Connection link;
  const Frames cnp = cnps_in(answer_to_mark(link.a, link.b));
  // About a thirtieth of the line rate.
  for (int i = 0; i < 200; ++i) {
    link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, kMtu)}});
    link.run_for(10us);
  }
  link.first.receive(cnp);
  link.first.sent.clear();
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 64 * kMtu)}});
  link.run_for(200us);
  EXPECT_NEAR(link.first.sent.size(), 10, 1);

  link.run_for(200ms);
  EXPECT_EQ(link.a.send_cq.statuses(), Statuses(202, kSuccess));
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 64 * kMtu)}});
  EXPECT_EQ(link.first.transmit().size(), 64);
}

TEST(Dcqcn, APacedQueuePairStillAcknowledgesAtOnce) {
  Connection link;
  link.first.receive(cnps_in(answer_to_mark(link.a, link.b)));
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 64 * kMtu)}});
  EXPECT_EQ(link.first.transmit().size(), 1);
  link.b.post({IBV_WR_RDMA_WRITE});
  EXPECT_EQ(acks_in(link.first.answer(link.second.transmit())).size(), 1);
}

/// Eight hosts send to host 0, by their WRITEs or its READs.
/// Prints a row of the incast table in docs/reference/performance.md.
Fabric::Report run_incast(SwitchOptions options, ibv_wr_opcode opcode) {
  options.hosts = 9;
  options.queue_frames = 512;
  Fabric fabric(options);
  const bool reads = opcode == IBV_WR_RDMA_READ;
  for (size_t i = 1; i <= 8; ++i) fabric.add_flow(reads ? 0 : i, reads ? i : 0, opcode, 64 * kMtu);
  const auto stretch = std::max(static_cast<int>(10 / options.link_gbps), 1);
  const Fabric::Report start = fabric.run_for(20ms * stretch);
  Fabric::Report report = fabric.run_for(50ms * stretch);
  fmt::print("| {} | {} Gb/s, {} µs | {} | {:.1f}% | {:.3f} | {} + {} | {:.0f}, {:.0f} |\n",
             reads ? "READ" : "WRITE", options.link_gbps, 4 * options.delay / 1us,
             options.congestion.algorithm == kControlOff.algorithm ? "off" : "DCQCN",
             100 * report.gbps / options.link_gbps, report.fairness, start.overflows,
             report.overflows, report.mean_depth, report.max_depth);
  return report;
}

TEST(Incast, DcqcnFillsTheLinkFairlyWhereNoControlOverflowsTheQueue) {
  const std::vector<std::pair<SwitchOptions, ibv_wr_opcode>> cases = {
      {{}, IBV_WR_RDMA_WRITE},
      {{}, IBV_WR_RDMA_READ},
      {{.delay = 50us}, IBV_WR_RDMA_WRITE},
      {{.link_gbps = 25}, IBV_WR_RDMA_WRITE},
      {{.congestion = {.line_rate_gbps = 2}, .link_gbps = 2, .delay = 50us}, IBV_WR_RDMA_WRITE},
  };
  for (auto [options, opcode] : cases) {
    const Fabric::Report paced = run_incast(options, opcode);
    EXPECT_GE(paced.gbps, 0.85 * options.link_gbps);
    EXPECT_GE(paced.fairness, 0.9);
    EXPECT_EQ(paced.overflows, 0);
    options.congestion = kControlOff;
    const Fabric::Report unpaced = run_incast(options, opcode);
    EXPECT_GT(unpaced.overflows, 0);
    EXPECT_LT(paced.mean_depth, unpaced.mean_depth / 2);
  }
}

TEST(Incast, StaysFairOnALineFarSlowerThanItWasToldOf) {
  const Fabric::Report report = run_incast({.link_gbps = 2, .delay = 50us}, IBV_WR_RDMA_WRITE);
  EXPECT_GE(report.gbps, 0.7 * 2);
  EXPECT_GE(report.fairness, 0.9);
}

}  // namespace
}  // namespace urnic::test
