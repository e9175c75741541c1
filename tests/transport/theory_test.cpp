// The transport on a modelled fabric, against the results that theory gives.

#include <numeric>

#include "fabric.h"

namespace urnic::test {
namespace {

using fabric::PortCounters;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;

constexpr uint32_t kMessageBytes = 64 * kMtu;
/// Ethernet, IPv4, UDP, the BTH and the ICRC; and the preamble, the frame check and the gap.
constexpr uint32_t kOverheadBytes = 14 + 20 + 8 + 12 + 4 + 24;
constexpr uint32_t kRethBytes = 16;
constexpr uint32_t kAethBytes = 4;
constexpr double kPayloadShare = double{kMtu} / (kMtu + kOverheadBytes);

enum class Control : uint8_t { kNone, kPfc, kPfcAndEcn };

fabric::Topology with_control(fabric::Topology topology, Control control, double gbps) {
  for (fabric::SwitchSettings& one : topology.switches) {
    one.host_link.rate_gbps = gbps;
    for (fabric::Uplink& uplink : one.uplinks) uplink.link.rate_gbps = gbps;
    one.pfc = control == Control::kNone ? 0 : wire::kAllPriorities;
    one.ecn = control == Control::kPfcAndEcn ? std::optional(fabric::EcnSettings{}) : std::nullopt;
  }
  return topology;
}

fabric::Topology one_switch(unsigned hosts, Control control, double gbps) {
  return with_control(fabric::single_switch(host_names(0, hosts)), control, gbps);
}

/// The first `near` hosts are on one switch, and the others behind its one uplink.
fabric::Topology two_switches(unsigned near, unsigned far, Control control, double gbps) {
  return with_control({{{.name = "near", .hosts = host_names(0, near)},
                        {.name = "far", .hosts = host_names(near, far), .uplinks = {{"near"}}}}},
                      control, gbps);
}

fabric::Topology leaf_spine(Control control, double gbps) {
  const std::vector<fabric::Uplink> uplinks{{"spine0"}, {"spine1"}};
  return with_control({{{.name = "leaf0", .hosts = {"host0", "host2"}, .uplinks = uplinks},
                        {.name = "leaf1", .hosts = {"host1", "host3"}, .uplinks = uplinks},
                        {.name = "spine0"},
                        {.name = "spine1"}}},
                      control, gbps);
}

/// Each flow's share of a link, once the fabric has settled.
std::vector<double> shares_of(Fabric& fabric, double gbps, Time settling, Time duration) {
  fabric.run_for(settling);
  std::vector<double> shares = fabric.run_for(duration).flow_gbps;
  for (double& share : shares) share /= gbps * kPayloadShare;
  return shares;
}

auto within(double fraction, double expected) { return DoubleNear(expected, fraction * expected); }

void expect_no_loss_and_no_resend(Fabric& fabric) {
  EXPECT_EQ(fabric.count(&PortCounters::drop_buffer_full), 0);
  EXPECT_EQ(fabric.count(Counter::kResentPackets), 0);
}

TEST(Theory, WithPfcEachOfManySendersGetsAnEqualShareAndNothingIsSentTwice) {
  for (const auto& [senders, gbps] : {std::pair(2U, 25.0), {5U, 100.0}, {16U, 400.0}}) {
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
      SCOPED_TRACE(testing::Message() << senders << " senders, opcode " << opcode);
      Fabric fabric(one_switch(senders + 1, Control::kPfc, gbps));
      const bool reads = opcode == IBV_WR_RDMA_READ;
      for (size_t i = 1; i <= senders; ++i) {
        fabric.add_flow(reads ? 0 : i, reads ? i : 0, opcode, kMessageBytes);
      }
      const Time duration = std::chrono::round<Time>(senders * 40ms / gbps);
      EXPECT_THAT(shares_of(fabric, gbps, duration / 4, duration),
                  Each(within(0.1, 1.0 / senders)));
      EXPECT_GT(fabric.counters_of("host1:switch0").paused_ns, 0);
      expect_no_loss_and_no_resend(fabric);
    }
  }
}

TEST(Theory, WithoutPfcOrEcnAnIncastLosesPacketsAndStillDeliversEveryByte) {
  constexpr unsigned kSenders = 4;
  constexpr uint32_t kBytesEach = 256 * kMtu;
  fabric::Topology topology = one_switch(kSenders + 1, Control::kNone, 100);
  topology.switches[0].buffer_bytes = 256 << 10;
  Fabric fabric(topology);
  std::vector<Fabric::Flow*> flows;
  for (size_t i = 0; i < kSenders; ++i) {
    Fabric::Flow& flow = *flows.emplace_back(&fabric.add_flow(i + 1, 0, IBV_WR_RDMA_WRITE, 0));
    flow.depth = 0;
    for (uint64_t at = 0; at < kBytesEach; at += kMessageBytes, ++flow.open) {
      flow.requester.post(
          {IBV_WR_RDMA_WRITE, {fabric.host(i + 1).sge(at, kMessageBytes)}, i * kBytesEach + at});
    }
  }
  fabric.run_for(1s);

  EXPECT_GT(fabric.counters_of("switch0:host0").drop_buffer_full, 0);
  EXPECT_EQ(fabric.count(&PortCounters::tx_pause_frames), 0);
  for (size_t i = 0; i < kSenders; ++i) {
    EXPECT_EQ(flows[i]->bytes, kBytesEach);
    EXPECT_TRUE(same_bytes(fabric.host(0).memory->read(i * kBytesEach, kBytesEach),
                           fabric.host(i + 1).memory->read(0, kBytesEach)));
  }
  EXPECT_GE(fabric.count(Counter::kResentPackets), fabric.count(&PortCounters::drop_buffer_full));
}

TEST(Theory, WithoutPfcOrEcnNoSenderShutsOutTheOthers) {
  for (const unsigned senders : {2, 5}) {
    fabric::Topology topology = one_switch(senders + 1, Control::kNone, 10);
    topology.switches[0].buffer_bytes = 512 << 10;
    Fabric fabric(topology);
    for (size_t i = 1; i <= senders; ++i)
      fabric.add_flow(i, 0, IBV_WR_RDMA_WRITE, 256 * kMtu).depth = 64;
    const Fabric::Report report = fabric.run_for(100ms);
    EXPECT_GT(report.overflows, 0);
    EXPECT_GT(report.fairness, 0.8);
  }
}

/// Host 1 is on the receiver's switch, and hosts 2 to 4 are behind the uplink.
std::vector<double> shares_of_near_and_far_senders(Control control, Time settling, Time duration) {
  constexpr double kGbps = 25;
  Fabric fabric(two_switches(2, 3, control, kGbps));
  for (size_t i = 1; i <= 4; ++i) fabric.add_flow(i, 0, IBV_WR_RDMA_WRITE, kMessageBytes);
  std::vector<double> shares = shares_of(fabric, kGbps, settling, duration);
  expect_no_loss_and_no_resend(fabric);
  return shares;
}

TEST(Theory, PfcSharesALinkByPortSoANearSenderGetsAsMuchAsThreeFarOnes) {
  const auto sixth = within(0.2, 1.0 / 6);
  EXPECT_THAT(shares_of_near_and_far_senders(Control::kPfc, 2ms, 10ms),
              ElementsAre(within(0.2, 0.5), sixth, sixth, sixth));
}

TEST(Theory, DcqcnSharesALinkByFlow) {
  EXPECT_THAT(shares_of_near_and_far_senders(Control::kPfcAndEcn, 10ms, 60ms),
              Each(within(0.2, 0.25)));
}

/// Hosts 2 to 4 on the near switch and host 5 on the far one send to host 0. The victim, from host
/// 6 to host 1, shares only the uplink with them.
double share_of_victim(Control control, Time settling, Time duration) {
  constexpr double kGbps = 25;
  Fabric fabric(two_switches(5, 2, control, kGbps));
  fabric.add_flow(6, 1, IBV_WR_RDMA_WRITE, kMessageBytes);
  for (size_t i = 2; i <= 5; ++i) fabric.add_flow(i, 0, IBV_WR_RDMA_WRITE, kMessageBytes);
  const double share = shares_of(fabric, kGbps, settling, duration).front();
  expect_no_loss_and_no_resend(fabric);
  return share;
}

TEST(Theory, PfcSlowsAFlowThatSharesOnlyAnUplinkWithAnIncastAndDcqcnFreesIt) {
  // The incast needs a quarter of the uplink. Pauses hold the victim to the same.
  EXPECT_THAT(share_of_victim(Control::kPfc, 2ms, 10ms), within(0.2, 0.25));
  EXPECT_THAT(share_of_victim(Control::kPfcAndEcn, 10ms, 20ms), within(0.2, 0.75));
}

TEST(Theory, AMessageOnAnIdlePathTakesItsDelaysAndSerialisationTimes) {
  constexpr unsigned kLinks = 4;
  for (const auto& [gbps, delay] : {std::pair(1.0, 5us), {100.0, 1us}, {400.0, 100us}}) {
    for (const uint32_t length : {8U, kMtu, 1024 * kMtu}) {
      SCOPED_TRACE(testing::Message() << length << " bytes at " << gbps);
      fabric::Topology topology = leaf_spine(Control::kPfcAndEcn, gbps);
      for (fabric::SwitchSettings& one : topology.switches) {
        one.host_link.delay = delay;
        for (fabric::Uplink& uplink : one.uplinks) uplink.link.delay = delay;
      }
      Fabric fabric(topology);
      Endpoint a(fabric.host(0), {});
      Endpoint b(fabric.host(1), {});
      a.connect(b);
      b.connect(a);
      a.post({IBV_WR_RDMA_WRITE, {fabric.host(0).sge(0, length)}});
      fabric.run_for(1s);

      // The first link sends every packet, and each switch must have the first whole.
      const uint32_t packets = (length + kMtu - 1) / kMtu;
      const uint32_t first_packet = std::min(length, kMtu) + kOverheadBytes + kRethBytes;
      const double bytes = length + packets * kOverheadBytes + kRethBytes +
                           (kLinks - 1) * first_packet + kLinks * (kOverheadBytes + kAethBytes);
      const double expected_ns = 8 * bytes / gbps + 2.0 * kLinks * Time(delay).count();
      EXPECT_THAT(static_cast<double>(a.send_cq.poll().at(0).timestamp),
                  within(0.002, expected_ns));
    }
  }
}

/// One rank of a ring all-reduce. In each step it sends a part to the next rank, and adds the part
/// that it receives to its own. In the second half of the steps it takes that part in place of its
/// own.
struct Rank {
  static constexpr unsigned kRanks = 4;
  static constexpr unsigned kSteps = 2 * (kRanks - 1);
  static constexpr uint32_t kPartBytes = 64 * kMtu;

  Rank(Host& host, unsigned index) : index(index), to_next(host, {}), from_previous(host, {}) {}

  static uint64_t inbox_of(unsigned step) { return uint64_t{kRanks + step} * kPartBytes; }
  [[nodiscard]] uint32_t part_sent_in(unsigned step) const {
    return (index + kSteps * kRanks - step) % kRanks * kPartBytes;
  }
  void send() {
    to_next.post({IBV_WR_SEND, {to_next.host.sge(part_sent_in(steps_done), kPartBytes)}});
  }
  void start() {
    for (unsigned step = 0; step < kSteps; ++step) {
      from_previous.post_receive(inbox_of(step), kPartBytes);
    }
    send();
  }
  void poll() {
    Data& bytes = to_next.memory().bytes;
    for (const ibv_wc_status status : from_previous.receive_cq.statuses()) {
      ASSERT_EQ(status, kSuccess);
      const uint8_t* received = &bytes[inbox_of(steps_done)];
      uint8_t* own = &bytes[part_sent_in(++steps_done)];
      for (uint32_t i = 0; i < kPartBytes; ++i) {
        own[i] = received[i] + (steps_done < kRanks ? own[i] : 0);
      }
      if (steps_done != kSteps) send();
    }
  }

  unsigned index;
  Endpoint to_next;
  Endpoint from_previous;
  unsigned steps_done = 0;
};

TEST(Theory, AnAllReduceEndsWithTheRightResultThoughASpineFails) {
  constexpr uint32_t kBytes = Rank::kRanks * Rank::kPartBytes;
  uint64_t lost = 0;
  for (const char* spine : {"spine0", "spine1"}) {
    for (const Time moment : {3us, 17us, 40us}) {
      Fabric fabric(leaf_spine(Control::kPfcAndEcn, 100));
      std::deque<Rank> ranks;
      Data sum(kBytes);
      for (unsigned i = 0; i < Rank::kRanks; ++i) {
        ranks.emplace_back(fabric.host(i), i);
        std::ranges::transform(sum, fabric.host(i).memory->bytes, sum.begin(),
                               std::plus<uint8_t>());
      }
      for (Rank& rank : ranks) {
        Endpoint& next = ranks[(rank.index + 1) % Rank::kRanks].from_previous;
        rank.to_next.connect(next);
        next.connect(rank.to_next);
      }
      for (Rank& rank : ranks) rank.start();
      fabric.program = [&](size_t host) { ranks[host].poll(); };

      fabric.run_for(moment);
      ASSERT_LT(ranks[0].steps_done, Rank::kSteps);
      fabric::Network& network = fabric.network();
      network.set_switch_fault(network.layout().find_node(spine).value(), {.is_down = true});
      fabric.run_for(1s);
      lost += fabric.count(&PortCounters::drop_link_down);
      for (Rank& rank : ranks) {
        EXPECT_EQ(rank.to_next.send_cq.statuses(), Statuses(Rank::kSteps, kSuccess));
        EXPECT_TRUE(same_bytes(rank.to_next.memory().read(0, kBytes), sum));
      }
    }
  }
  EXPECT_GT(lost, 0);
}

}  // namespace
}  // namespace urnic::test
