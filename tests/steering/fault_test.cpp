// Fault rules: their text, and which packets they pick.

#include <gmock/gmock.h>

#include <set>

#include "steering/flow_table.h"
#include "steering/language/language.h"
#include "support/frames.h"

namespace urnic::test {
namespace {

using namespace std::chrono_literals;
using steering::FaultRules;

struct FaultRule : testing::Test {
  steering::RuleId add(std::string_view text) { return table->add(steering::parse_rule(text)); }

  FaultRules::Outcome send(uint32_t psn, uint32_t qp = 0x11, uint32_t incarnation = 1) {
    return table->reader().faults().judge(wire::parse(frame), true,
                                          FaultRules::Place{wire::Qpn{qp}, incarnation, psn}, now);
  }

  std::optional<steering::FlowTable> table{std::in_place};
  Frame frame = ethernet(ipv4(ud_send(0x12, 5, 1, 0x11)));
  FaultRules::Time now = 1s;
};

TEST_F(FaultRule, PrintsAsItWasWritten) {
  for (const char* text : {"egress chance=0.001% seed=7 bth actions=drop",
                           "chance=100% actions=count", "nth=3 actions=duplicate,corrupt,ecn",
                           "actions=reorder:3", "qp.psn=2 qp.round=1-2 bth.dqp=0x11 actions=drop",
                           "actions=delay:1.5ms,jitter:250us,rate:2.5gbit"}) {
    EXPECT_EQ(to_string(steering::parse_rule(text)), text);
  }
}

TEST_F(FaultRule, IsRefusedWithWhatWasExpected) {
  for (const auto& [text, complaint] : std::initializer_list<std::pair<const char*, const char*>>{
           {"chance=1 actions=drop", "chance: expected 0% to 100%, with the unit"},
           {"chance=101% actions=drop", "chance: expected 0% to 100%"},
           {"chance=nan% actions=drop", "chance: expected"},
           {"chance=-1% actions=drop", "chance: expected"},
           {"nth=0 actions=drop", "nth: expected a number from 1"},
           {"qp.psn=5-3 actions=drop", "or a range such as 3-5"},
           {"qp.psn=-3 actions=drop", "qp.psn: expected"},
           {"actions=delay:5", "delay: expected 1us to 10s, with the unit"},
           {"actions=rate:1mb", "rate: expected 1kbit to 1000gbit"},
           {"actions=jitter:1ms", "jitter needs a delay"},
           {"actions=drop,corrupt", "drop cannot go with another fault"},
           {"actions=ecn,qp:5", "a fault rule cannot tag, mirror or deliver"},
           {"priority=1 actions=ecn", "takes no type, priority or dont_trap"}}) {
    EXPECT_THAT([rule = text] { steering::parse_rule(rule); },
                testing::ThrowsMessage<steering::RuleError>(testing::HasSubstr(complaint)));
  }
}

TEST_F(FaultRule, ChancePicksTheSamePacketsInAnyOrder) {
  const auto lost = [&](std::string_view rule, bool backwards) {
    table.emplace();
    add(rule);
    std::set<uint32_t> psns;
    for (uint32_t i = 0; i < 20000; ++i) {
      const uint32_t psn = backwards ? 19999 - i : i;
      if (send(psn).drop) psns.insert(psn);
      if (backwards) send(psn / 3, 0x99);
    }
    return psns;
  };
  const std::set<uint32_t> first = lost("egress chance=5% seed=1 actions=drop", false);
  EXPECT_NEAR(first.size(), 1000, 100);
  EXPECT_EQ(lost("egress chance=5% seed=1 actions=drop", true), first);
  EXPECT_NE(lost("egress chance=5% seed=2 actions=drop", false), first);
  EXPECT_THAT(lost("chance=100% actions=drop", false), testing::IsEmpty());
}

TEST_F(FaultRule, RoundsAreCountedForEachPacketOfEachLifeOfAQp) {
  const steering::RuleId id = add("egress qp.psn=2 qp.round=1-2 actions=drop");
  std::vector<bool> dropped;
  for (const uint32_t psn : {1, 2, 3, 2, 3, 2}) dropped.push_back(send(psn).drop);
  EXPECT_THAT(dropped, testing::ElementsAre(false, true, false, true, false, false));
  EXPECT_TRUE(send(2, 0x12).drop);
  EXPECT_TRUE(send(2, 0x11, 2).drop);
  EXPECT_EQ(table->hits(id).packets, 4);
}

TEST_F(FaultRule, PacketsInFlightTogetherKeepTheirOwnRounds) {
  constexpr uint32_t kQps = 2048;
  constexpr uint32_t kPackets = 8;
  add("egress qp.round=1 actions=drop");
  std::array<uint32_t, 3> dropped{};
  for (uint32_t& in_round : dropped) {
    for (uint32_t i = 0; i < kQps * kPackets; ++i) {
      if (send(i % kPackets, 0x11 + i / kPackets).drop) ++in_round;
    }
  }
  EXPECT_THAT(dropped, testing::ElementsAre(kQps * kPackets, 0, 0));
}

TEST_F(FaultRule, EveryRuleThatMatchesActs) {
  add("egress nth=2-3 actions=duplicate");
  add("egress nth=3 actions=corrupt");
  add("egress tcp actions=ecn");
  EXPECT_FALSE(send(0).duplicate);
  EXPECT_TRUE(send(1).duplicate);
  const FaultRules::Outcome third = send(2);
  EXPECT_TRUE(third.duplicate && third.corrupt && !third.mark);
  EXPECT_FALSE(send(3).duplicate);
}

TEST_F(FaultRule, JitterSpreadsTheDelayBothWays) {
  add("egress actions=delay:1ms,jitter:200us");
  std::set<FaultRules::Time> delays;
  for (uint32_t psn = 0; psn < 5000; ++psn) delays.insert(send(psn).delay);
  EXPECT_EQ(*delays.begin(), 800us);
  EXPECT_EQ(*delays.rbegin(), 1200us);
}

TEST_F(FaultRule, ARateQueuesFramesAndDropsPastItsBacklog) {
  frame.resize(1000);
  add("egress actions=rate:8mbit");
  for (uint32_t psn = 0; psn <= 50; ++psn) EXPECT_EQ(send(psn).delay, (psn + 1) * 1ms);
  EXPECT_TRUE(send(51).drop);
  now += 1s;
  EXPECT_EQ(send(52).delay, 1ms);
}

TEST_F(FaultRule, ARefusedLoadKeepsTheOldRulesAndTheirCounts) {
  add("egress nth=2 actions=drop");
  send(0);
  const std::vector too_many(FaultRules::kMaxRules + 1, steering::parse_rule("actions=ecn"));
  EXPECT_THROW(table->replace(0, too_many), steering::RefusedRule);
  EXPECT_TRUE(send(1).drop);
  table->replace(0, {});
  EXPECT_FALSE(table->reader().faults().watch(true));
}

}  // namespace
}  // namespace urnic::test
