// Rules as programs give them to ibv_create_flow, and what they then do to frames.

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <infiniband/verbs.h>

#include <random>

#include "steering/flow_table.h"
#include "steering/language/language.h"
#include "steering/verbs_rule.h"
#include "support/frames.h"

namespace urnic::test {
namespace {

using namespace steering;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

constexpr ibv_flow_attr kNormal{};
constexpr ibv_flow_attr kDontTrap{.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP};
constexpr ibv_flow_attr kEgress{.flags = IBV_FLOW_ATTR_FLAGS_EGRESS};
constexpr ibv_flow_spec_action_drop kDrop{IBV_FLOW_SPEC_ACTION_DROP, sizeof(kDrop)};
constexpr const char* kGroupMac = "01:00:5e:01:01:01";

template <typename Spec>
Spec sized(ibv_flow_spec_type type, Spec spec) {
  spec.type = type;
  spec.size = sizeof(spec);
  return spec;
}

template <typename Spec>
Spec inner(Spec spec) {
  return sized(static_cast<ibv_flow_spec_type>(spec.type | IBV_FLOW_SPEC_INNER), spec);
}

auto eth(ibv_flow_eth_filter value = {}, ibv_flow_eth_filter mask = {}) {
  return sized(IBV_FLOW_SPEC_ETH, ibv_flow_spec_eth{.val = value, .mask = mask});
}
auto ipv4_to(const char* address, uint32_t mask = ~0U) {
  return sized(IBV_FLOW_SPEC_IPV4, ibv_flow_spec_ipv4{.val = {.dst_ip = inet_addr(address)},
                                                      .mask = {.dst_ip = htonl(mask)}});
}
auto ipv4_ext(ibv_flow_ipv4_ext_filter value, ibv_flow_ipv4_ext_filter mask) {
  return sized(IBV_FLOW_SPEC_IPV4_EXT, ibv_flow_spec_ipv4_ext{.val = value, .mask = mask});
}
auto ipv6_spec(ibv_flow_ipv6_filter value = {}, ibv_flow_ipv6_filter mask = {}) {
  return sized(IBV_FLOW_SPEC_IPV6, ibv_flow_spec_ipv6{.val = value, .mask = mask});
}
auto udp_to(uint16_t port, uint16_t mask = 0xffff) {
  return sized(IBV_FLOW_SPEC_UDP, ibv_flow_spec_tcp_udp{.val = {.dst_port = htons(port)},
                                                        .mask = {.dst_port = htons(mask)}});
}
auto any_tcp() { return sized(IBV_FLOW_SPEC_TCP, ibv_flow_spec_tcp_udp{}); }
auto vni(uint32_t id, uint32_t mask = 0xffffff) {
  return sized(IBV_FLOW_SPEC_VXLAN_TUNNEL,
               ibv_flow_spec_tunnel{.val = {htonl(id)}, .mask = {htonl(mask)}});
}
auto gre_key(uint32_t key) {
  return sized(IBV_FLOW_SPEC_GRE,
               ibv_flow_spec_gre{.val = {.key = htonl(key)}, .mask = {.key = ~0U}});
}
auto tag(uint32_t id) {
  return sized(IBV_FLOW_SPEC_ACTION_TAG, ibv_flow_spec_action_tag{.tag_id = id});
}
auto count(uintptr_t handle) {
  return sized(IBV_FLOW_SPEC_ACTION_COUNT,
               ibv_flow_spec_counter_action{.counters = std::bit_cast<ibv_counters*>(handle)});
}

template <typename... Specs>
Frame flow(ibv_flow_attr attr, const Specs&... specs) {
  attr.num_of_specs += sizeof...(specs);
  if (attr.port == 0) attr.port = 1;
  Frame bytes = behind(attr, {});
  ((bytes = joined(bytes, wire::bytes_of(specs))), ...);
  return bytes;
}

Frame tunnelled(uint32_t id, const Frame& inside = dns()) {
  return ethernet(ipv4(vxlan(id, inside)));
}
Frame multicast() { return ethernet(ipv4(udp(1, 53), "192.0.2.1", "239.1.1.1"), kGroupMac); }

Delivery to(uint32_t qpn, uint32_t tag = 0) { return {wire::Qpn{qpn}, tag, false}; }

class VerbsFlow : public testing::Test {
 protected:
  /// Also checks that the rule can be printed and read back, and reads it from an odd address.
  RuleId add(uint32_t qpn, const Frame& bytes) {
    const Frame shifted = joined(Frame(1), bytes);
    const Rule rule = rule_from_verbs(wire::Bytes(shifted).subspan(1), wire::Qpn{qpn});
    EXPECT_TRUE(parse_rule(to_string(rule)) == rule) << to_string(rule);
    return table_.add(rule);
  }

  int errno_of(const Frame& bytes, uint32_t qpn = 9) {
    try {
      table_.remove(add(qpn, bytes));
      return 0;
    } catch (const RuleError& error) {
      return error.code();
    }
  }

  std::vector<Delivery> steer(const Frame& frame, decltype(&RuleReader::steer) step = nullptr) {
    verdict_ = (table_.reader().*(step != nullptr ? step : &RuleReader::steer))(wire::parse(frame));
    return {verdict_.deliveries.begin(), verdict_.deliveries.end()};
  }

  FlowTable table_;
  Verdict verdict_{};
};

TEST_F(VerbsFlow, AMaskedVniMatchesItsWholeRange) {
  add(1, flow(kNormal, vni(0xab1200, 0xffff00), tag(7)));
  EXPECT_THAT(steer(tunnelled(0xab1200)), ElementsAre(to(1, 7)));
  EXPECT_THAT(steer(tunnelled(0xab12ff)), ElementsAre(to(1, 7)));
  EXPECT_TRUE(verdict_.claimed);
  EXPECT_THAT(steer(tunnelled(0xab1300)), IsEmpty());
}

TEST_F(VerbsFlow, AFrameThatMatchesNothingIsNotClaimed) {
  add(1, flow(kNormal, vni(0)));
  for (const Frame& frame : {tunnelled(1), dns(), Frame(3)}) {
    EXPECT_THAT(steer(frame), IsEmpty());
    EXPECT_FALSE(verdict_.claimed);
  }
}

TEST_F(VerbsFlow, InnerAndOuterSpecsSeeOnlyTheirOwnHeaders) {
  add(1, flow(kNormal, udp_to(53)));
  add(2, flow(kNormal, inner(udp_to(53))));
  add(3, flow({.priority = 1}, inner(eth())));
  EXPECT_THAT(steer(dns()), ElementsAre(to(1)));
  EXPECT_THAT(steer(tunnelled(5)), ElementsAre(to(2)));
  EXPECT_THAT(steer(ethernet(ipv4(gre(1, ipv6(udp(1, 53)))))), ElementsAre(to(2)));
  EXPECT_THAT(steer(tunnelled(5, tunnelled(6))), ElementsAre(to(3)));
  EXPECT_THAT(steer(ethernet(ipv4(udp(1, 54)))), IsEmpty());
}

TEST_F(VerbsFlow, SpecsWithZeroMasksStillImplyTheirProtocol) {
  add(1, flow(kNormal, ipv6_spec(), any_tcp()));
  EXPECT_THAT(steer(ethernet(ipv6(tcp(1, 2)))), ElementsAre(to(1)));
  EXPECT_THAT(steer(ethernet(ipv6(udp(1, 2)))), IsEmpty());
  EXPECT_THAT(steer(ethernet(ipv4(tcp(1, 2)))), IsEmpty());
}

TEST_F(VerbsFlow, AFragmentMatchesItsProtocolButNoPort) {
  add(1, flow(kNormal, udp_to(0, 0x8000)));
  add(2, flow({.priority = 1}, udp_to(0, 0)));
  EXPECT_THAT(steer(ethernet(ipv4_fragment(udp(1, 53), 0x2000))), ElementsAre(to(2)));
  EXPECT_THAT(steer(ethernet(ipv4_with_options(udp(1, 53)))), ElementsAre(to(1)));
}

TEST_F(VerbsFlow, AVlanMaskDemandsATagAndEtherTypeFollowsTheTags) {
  add(1, flow(kNormal, eth({.ether_type = htons(0x800), .vlan_tag = htons(0xa000)},
                           {.ether_type = 0xffff, .vlan_tag = htons(0xe000)})));
  add(2, flow(kNormal, eth({}, {.vlan_tag = htons(0xfff)})));
  EXPECT_THAT(steer(ethernet(vlan(0xa005, vlan(0, ipv4(udp(1, 2)))))), ElementsAre(to(1)));
  EXPECT_THAT(steer(ethernet(vlan(0, ipv4(udp(1, 2))))), ElementsAre(to(2)));
  EXPECT_THAT(steer(dns()), IsEmpty());
}

TEST_F(VerbsFlow, EachSpecLandsInItsFields) {
  const auto text = [&](const Frame& bytes) { return to_string(table_.rule(add(1, bytes))); };
  EXPECT_EQ(
      text(flow(kNormal, ipv4_ext({.src_ip = htonl(0x0a000000), .proto = 1, .tos = 0x68},
                                  {.src_ip = htonl(0xff000000), .proto = 0xff, .tos = 0xfc}))),
      "priority=0 ip.proto=1 ip.tos=0x68/0xfc ipv4.src=10.0.0.0/8 actions=qp:0x1");
  EXPECT_EQ(text(flow(kNormal, ipv6_spec({.dst_ip = {0xfd}, .flow_label = htonl(0xabcde)},
                                         {.dst_ip = {0xff}, .flow_label = htonl(0xfffff)}))),
            "priority=0 ipv6.dst=fd00::/8 ipv6.label=0xabcde actions=qp:0x1");
  EXPECT_EQ(text(flow(kNormal, gre_key(0x1234), count(5))),
            "priority=0 ip.proto=47 gre.key=0x1234 actions=count:5,qp:0x1");
}

TEST_F(VerbsFlow, TheLowestPriorityWinsAndDontTrapCopiesOnTheWay) {
  add(1, flow({.priority = 2}, eth()));
  const RuleId first = add(2, flow({.priority = 1}, udp_to(53)));
  add(3, flow({.priority = 1, .flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP}, eth()));
  EXPECT_THAT(steer(dns()), ElementsAre(to(3), to(2)));
  table_.remove(first);
  EXPECT_THAT(steer(dns()), ElementsAre(to(3), to(1)));
}

TEST_F(VerbsFlow, DontTrapAloneClaimsNothing) {
  add(1, flow(kDontTrap, eth(), tag(4)));
  EXPECT_THAT(steer(dns()), ElementsAre(to(1, 4)));
  EXPECT_FALSE(verdict_.claimed);
  EXPECT_EQ(verdict_.transport_tag, 0);
}

TEST_F(VerbsFlow, OnlyTheFirstSpecMakesARuleMulticastOnlyAndLast) {
  add(1, flow(kNormal, ipv4_to("239.1.1.1")));
  add(2, flow(kNormal, eth({.dst_mac = {1}}, {.dst_mac = {1}})));
  EXPECT_THAT(steer(multicast()), ElementsAre(to(1)));
  add(3, flow({.priority = 15}, eth(), ipv4_to("239.1.1.1")));
  EXPECT_THAT(steer(multicast()), ElementsAre(to(3)));
}

TEST_F(VerbsFlow, AnExtendedIpv4SpecMakesARuleMulticastOnlyToo) {
  add(1, flow(kNormal, ipv4_ext({.dst_ip = inet_addr("239.1.1.1")}, {.dst_ip = ~0U})));
  EXPECT_THAT(steer(multicast()), ElementsAre(to(1)));
  add(2, flow({.priority = 15}, udp_to(53)));
  EXPECT_THAT(steer(multicast()), ElementsAre(to(2)));
}

TEST_F(VerbsFlow, IdenticalMulticastRulesFeedEveryListener) {
  const RuleId first = add(1, flow(kNormal, ipv4_to("239.1.1.1")));
  add(2, flow({.priority = 3}, ipv4_to("239.1.1.1")));
  EXPECT_THAT(steer(multicast()), UnorderedElementsAre(to(1), to(2)));
  table_.remove(first);
  EXPECT_THAT(steer(multicast()), ElementsAre(to(2)));
}

TEST_F(VerbsFlow, OverlappingMulticastRulesFeedOneListenerUnlessDontTrap) {
  add(1, flow(kNormal, ipv4_to("239.1.1.1")));
  add(2, flow(kNormal, ipv4_to("239.1.1.0", 0xfffffffc)));
  EXPECT_THAT(steer(multicast()), ElementsAre(to(1)));
  add(2, flow(kDontTrap, ipv4_to("239.1.1.0", 0xfffffffc)));
  EXPECT_THAT(steer(multicast()), UnorderedElementsAre(to(1), to(2)));
}

TEST_F(VerbsFlow, ARuleTwiceOnOneQueuePairGivesOneCopyUntilBothAreGone) {
  const RuleId first = add(1, flow(kNormal, udp_to(53)));
  const RuleId second = add(1, flow(kNormal, udp_to(53)));
  EXPECT_THAT(steer(dns()), ElementsAre(to(1)));
  table_.remove(first);
  EXPECT_THAT(steer(dns()), ElementsAre(to(1)));
  table_.remove(second);
  EXPECT_THAT(steer(dns()), IsEmpty());
  EXPECT_TRUE(table_.empty());
}

TEST_F(VerbsFlow, AnEqualRuleWithAnotherTagOrFateIsRefusedWhileTheFirstLives) {
  const RuleId first = add(1, flow(kNormal, udp_to(53), tag(1)));
  EXPECT_EQ(errno_of(flow(kNormal, udp_to(53), tag(2))), EEXIST);
  EXPECT_EQ(errno_of(flow(kNormal, udp_to(53), tag(0))), EEXIST);
  EXPECT_EQ(errno_of(flow(kNormal, udp_to(53), kDrop)), EEXIST);
  EXPECT_THAT(steer(dns()), ElementsAre(to(1, 1)));
  table_.remove(first);
  add(2, flow(kNormal, udp_to(53), tag(2)));
  add(3, flow(kNormal, udp_to(53)));
  EXPECT_THAT(steer(dns()), UnorderedElementsAre(to(2, 2), to(3, 2)));
}

TEST_F(VerbsFlow, TagsKeepAll24Bits) {
  for (const uint32_t id : {1, 0xfffff, 0x100000, 0xabcdef, 0xffffff}) {
    add(1, flow(kNormal, vni(id), tag(id)));
    EXPECT_THAT(steer(tunnelled(id)), ElementsAre(to(1, id)));
  }
  EXPECT_EQ(errno_of(flow(kNormal, tag(0x1000000))), EINVAL);
  add(1, flow(kNormal, udp_to(53)));
  EXPECT_THAT(steer(dns()), ElementsAre(to(1, 0)));
}

TEST_F(VerbsFlow, DefaultRulesIgnoreTheirSpecsAndTakeOnlyUnclaimedFrames) {
  add(1, flow({.type = IBV_FLOW_ATTR_ALL_DEFAULT}, udp_to(9), tag(5)));
  add(1, flow({.type = IBV_FLOW_ATTR_MC_DEFAULT}));
  add(2, flow({.type = IBV_FLOW_ATTR_MC_DEFAULT}));
  EXPECT_THAT(steer(multicast()), IsEmpty());
  EXPECT_THAT(steer(dns(), &RuleReader::steer_unclaimed), ElementsAre(to(1)));
  EXPECT_THAT(steer(multicast(), &RuleReader::steer_unclaimed), ElementsAre(to(1), to(2)));
  EXPECT_TRUE(verdict_.claimed);
}

TEST_F(VerbsFlow, ASnifferSeesBothDirectionsAndDroppedFrames) {
  add(2, flow(kNormal, udp_to(53), kDrop));
  EXPECT_FALSE(table_.reader().watches_egress());
  add(1, flow({.type = IBV_FLOW_ATTR_SNIFFER}, udp_to(9), tag(5)));
  EXPECT_TRUE(table_.reader().watches_egress());
  EXPECT_THAT(steer(dns()), ElementsAre(to(1)));
  EXPECT_TRUE(verdict_.claimed && verdict_.dropped);
  EXPECT_THAT(steer(dns(), &RuleReader::steer_egress), ElementsAre(to(1)));
  EXPECT_FALSE(verdict_.claimed);
}

TEST_F(VerbsFlow, AnEgressRuleLetsAFrameOutUnlessItDrops) {
  add(1, flow(kEgress, udp_to(53)));
  add(1, flow({.priority = 1, .flags = IBV_FLOW_ATTR_FLAGS_EGRESS}, kDrop));
  EXPECT_THAT(steer(dns(), &RuleReader::steer_egress), IsEmpty());
  EXPECT_FALSE(verdict_.claimed);
  steer(tunnelled(1), &RuleReader::steer_egress);
  EXPECT_TRUE(verdict_.claimed && verdict_.dropped);
  steer(tunnelled(1));
  EXPECT_FALSE(verdict_.claimed);
}

TEST_F(VerbsFlow, ARuleCountsOnlyTheFramesSinceItWasAdded) {
  const RuleId first = add(1, flow(kNormal, udp_to(53)));
  steer(dns());
  const RuleId second = add(2, flow(kNormal, udp_to(53)));
  steer(dns());
  steer(tunnelled(1));
  EXPECT_EQ(table_.hits(first), (Hits{2, 2 * dns().size()}));
  EXPECT_EQ(table_.hits(second), (Hits{1, dns().size()}));
}

TEST_F(VerbsFlow, BadAttributesGetTheErrnoOfMlx5) {
  EXPECT_EQ(errno_of(flow({.priority = 15})), 0);
  EXPECT_EQ(errno_of(flow({.priority = 16})), ENOMEM);
  EXPECT_EQ(errno_of(flow({.port = 2})), EINVAL);
  EXPECT_EQ(errno_of(flow({.comp_mask = 1})), EINVAL);
  EXPECT_EQ(errno_of(flow({.flags = 1})), EINVAL);
  for (const auto type : {IBV_FLOW_ATTR_ALL_DEFAULT, IBV_FLOW_ATTR_MC_DEFAULT}) {
    EXPECT_EQ(errno_of(flow({.type = type, .flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP})), EINVAL);
    EXPECT_EQ(errno_of(flow({.type = type, .flags = IBV_FLOW_ATTR_FLAGS_EGRESS})), EINVAL);
  }
  const auto any = eth();
  EXPECT_EQ(errno_of(flow(kNormal, any, any, any, any, any, any, any, any, any, any)), 0);
  EXPECT_EQ(errno_of(flow(kNormal, any, any, any, any, any, any, any, any, any, any, any)), EINVAL);
}

TEST_F(VerbsFlow, BadSpecsGetTheErrnoOfMlx5) {
  const auto with_ipv4 = [&](uint16_t ether_type, uint16_t mask) {
    return errno_of(flow(kNormal,
                         eth({.ether_type = htons(ether_type)}, {.ether_type = htons(mask)}),
                         ipv4_to("192.0.2.2")));
  };
  EXPECT_EQ(with_ipv4(0x0800, 0xffff), 0);
  EXPECT_EQ(with_ipv4(0x8847, 0xffff), 0);
  EXPECT_EQ(with_ipv4(0x86dd, 0xffff), EINVAL);
  EXPECT_EQ(with_ipv4(0x0800, 0xff00), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, vni(1, ~0U))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, vni(1U << 24))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, inner(vni(1)))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, inner(tag(1)))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, udp_to(53, 0xff00))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, udp_to(53), any_tcp())), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, ipv4_ext({.proto = 6}, {.proto = 0xff}), udp_to(1))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, ipv6_spec({}, {.flow_label = htonl(1U << 20)}))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, count(0))), EINVAL);
  EXPECT_EQ(errno_of(flow(kNormal, ipv4_ext({}, {.ttl = 1}))), EOPNOTSUPP);
  EXPECT_EQ(errno_of(flow(kNormal, ipv4_ext({}, {.flags = 1}))), EOPNOTSUPP);
  EXPECT_EQ(errno_of(flow(kNormal, ipv6_spec({}, {.hop_limit = 1}))), EOPNOTSUPP);
  const ibv_flow_spec_gre with_key_bit{.mask = {.c_ks_res0_ver = htons(0x2000)}};
  EXPECT_EQ(errno_of(flow(kNormal, sized(IBV_FLOW_SPEC_GRE, with_key_bit))), EOPNOTSUPP);
  EXPECT_EQ(errno_of(flow(kNormal, sized(IBV_FLOW_SPEC_ESP, ibv_flow_spec_esp{}))), EOPNOTSUPP);
}

TEST_F(VerbsFlow, TruncatedBytesAreRefusedAndDamagedOnesDoNoHarm) {
  const Frame whole = flow(kNormal, eth(), ipv6_spec(), vni(1), inner(udp_to(53)), tag(1));
  for (auto end = whole.begin(); end != whole.end(); ++end) {
    EXPECT_EQ(errno_of(Frame(whole.begin(), end)), EINVAL);
  }
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    Frame damaged = whole;
    for (int i = 0; i < 3; ++i) damaged[random() % damaged.size()] ^= 1U << random() % 8;
    EXPECT_THAT(errno_of(damaged), testing::AnyOf(0, EINVAL, ENOMEM, EOPNOTSUPP));
  }
}

}  // namespace
}  // namespace urnic::test
