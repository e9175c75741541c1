// What operators use: the rule language and its actions, replacing rules, tracing, and RSS.

#include <gmock/gmock.h>
#include <infiniband/verbs.h>

#include "steering/language/language.h"
#include "steering/rss.h"
#include "steering/trace.h"
#include "support/frames.h"

namespace urnic::test {
namespace {

using namespace steering;
using testing::_;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;
using testing::ThrowsMessage;
using wire::Qpn;

std::vector<Rule> rules(std::string_view text) { return parse_rule_file(text, "test").rules; }

struct TableOf : FlowTable {
  explicit TableOf(std::string_view text) { replace(0, rules(text)); }
};

bool matches(const std::string& terms, const Frame& frame) {
  return TableOf(terms + " actions=drop").reader().steer(wire::parse(frame)).dropped;
}

std::vector<Delivery> deliveries(const Verdict& verdict) {
  return {verdict.deliveries.begin(), verdict.deliveries.end()};
}

TEST(Language, PrintsWhatItParses) {
  for (const char* text : {
           "priority=1 vxlan.vni=42 inner.udp.dport=53 actions=tag:7,qp:0x12",
           "priority=0 eth.dst=01:00:5e:00:00:00/ff:ff:ff:80:00:00 vlan=0 actions=count",
           "priority=0 dont_trap ipv4.src=10.0.0.0/8 ipv4.dst=0.0.0.1/0.0.0.1 actions=qp:0x1",
           "priority=0 egress ipv6.src=::ffff:192.0.2.0/120 tcp actions=mirror:0x2,pass",
           "priority=15 vxlan inner.bth.psn=256/0xffff00 actions=decap,qp:0x3",
           "type=sniffer actions=qp:0x4",
       }) {
    EXPECT_EQ(to_string(parse_rule(text)), text);
  }
}

TEST(Language, ReadsFilesAsPeopleSaveThem) {
  const RuleFile file = parse_rule_file(
      "\xef\xbb\xbf# tenants\r\n\r\n"
      "\tPRIORITY=0X0A\tVxlan.VNI = 0x2A  actions=Tag:010, QP:18 # first\r\n"
      "  \r"
      "eth.src=02-AB-00-00-00-00/16 actions=drop",
      "rules.txt");
  EXPECT_THAT(file.lines, ElementsAre(3, 5));
  EXPECT_EQ(to_string(file.rules.at(0)), "priority=10 vxlan.vni=42 actions=tag:10,qp:0x12");
  EXPECT_EQ(to_string(file.rules.at(1)),
            "priority=0 eth.src=02:ab:00:00:00:00/ff:ff:00:00:00:00 actions=drop");
}

TEST(Language, AnErrorNamesTheFileLineFieldAndWhatWasExpected) {
  const std::pair<const char*, const char*> cases[] = {
      {"udp.dport=65536 actions=drop", "udp.dport: expected a number from 0 to 65535"},
      {"udp.dport actions=drop", "udp.dport: expected a number"},
      {"udp.port=1 actions=drop", "unknown field: expected one of udp.sport, udp.dport, not"},
      {"inner.vxlan.vni=1 actions=drop", "unknown field"},
      {"ipv4.dst=::1 actions=drop", "ipv4.dst: expected an IPv4 address"},
      {"ipv4.dst=10.0.0.0/33 actions=drop", "ipv4.dst: expected an IPv4 address"},
      {"ipv4.dst=10.1.2.3/8 actions=drop",
       "ipv4.dst=10.1.2.3/8 has value bits outside its mask; expected ipv4.dst=10.0.0.0/8"},
      {"tcp udp.dport=1 actions=drop", "udp.dport needs ip.proto=17, which contradicts ip.proto=6"},
      {"vlan.id=1 vlan.id=1 actions=drop", "vlan.id: given twice"},
      {"priority=16 actions=drop", "priority: expected a number from 0 to 15"},
      {"type=odd actions=drop", "type: expected one of normal, "},
      {"egress=0 actions=drop", "egress: expected no value"},
      {"udp", "actions: missing"},
      {"actions=", "actions: expected some of tag:N"},
      {"actions=queue:1", "actions: expected some of tag:N"},
      {"actions=tag:0x1000000", "tag: expected a number from 0 to 16777215"},
      {"actions=drop,qp:1", "drop cannot go with qp"},
      {"actions=decap,qp:1", "decap needs a rule that matches only VXLAN"},
      {"type=sniffer udp actions=qp:1", "a sniffer or default rule takes no match fields"},
  };
  for (const auto& [line, message] : cases) {
    const std::string text = std::string("actions=count\n") + line;
    EXPECT_THAT([&] { rules(text); },
                ThrowsMessage<RuleError>(StartsWith(std::string("test:2: ") + message)));
  }
}

TEST(Language, HelpNamesEveryField) {
  const std::string help = language_help();
  for (const FieldInfo& info : kFieldRows) EXPECT_THAT(help, HasSubstr(std::string(info.name)));
}

TEST(Fields, EachReadsItsOwnBitsOutsideAndInsideATunnel) {
  const wire::IpRoute route{ip("2001:db8::1"), ip("fd00::2"), 0x6a, 64, 0xabcde};
  const Frame roce = ethernet(vlan(0xb064, datagram(ud_send(0x12, 77, 0x1234, 0x34), route)));
  const std::pair<Frame, std::vector<std::string>> cases[] = {
      {roce,
       {"eth.dst=02:00:00:00:00:02",
        "eth.src=02:00:00:00:00:01",
        "eth.type=0x86dd",
        "vlan.id=100",
        "vlan.dei=1",
        "vlan.pcp=5",
        "ip.version=6",
        "ip.proto=17",
        "ip.tos=0x6a",
        "ipv6.src=2001:db8::1",
        "ipv6.dst=fd00::2",
        "ipv6.label=0xabcde",
        "udp.sport=0xc000",
        "udp.dport=4791",
        "bth.opcode=0x64",
        "bth.dqp=0x12",
        "bth.psn=77",
        "bth.pkey=0xffff",
        "deth.qkey=0x1234",
        "deth.sqp=0x34"}},
      {ethernet(ipv4(tcp(7, 80), "10.0.0.1", "10.0.0.2")),
       {"ipv4.src=10.0.0.1", "ipv4.dst=10.0.0.2", "tcp.sport=7", "tcp.dport=80"}},
      {ethernet(ipv4_fragment(udp(1, 2), 1)), {"ip.frag"}},
  };
  for (const auto& [frame, terms] : cases) {
    for (const std::string& term : terms) {
      EXPECT_TRUE(matches(term, frame)) << term;
      EXPECT_TRUE(matches("inner." + term, ethernet(ipv4(vxlan(1, frame))))) << term;
      EXPECT_FALSE(matches("inner." + term, frame)) << term;
      EXPECT_FALSE(matches(term, Frame())) << term;
    }
  }
  EXPECT_TRUE(matches("gre.flags=0x2000 gre.proto=0x800 gre.key=9",
                      ethernet(ipv6(gre(9, ipv4(udp(1, 2)))))));
  EXPECT_TRUE(matches("vlan=0 tcp=0 tunnel=0", dns()));
  EXPECT_FALSE(matches("vlan=0", roce));
}

TEST(Actions, ATagWithoutAQueuePairGoesToTheTransport) {
  const Frame frame = ethernet(ipv4(ud_send(0x12, 0, 1, 2)));
  for (const char* text :
       {"bth.dqp=0x12 actions=tag:7", "bth.dqp=0x12 actions=tag:7,roce\npriority=1 actions=drop"}) {
    TableOf table(text);
    EXPECT_THAT(table.reader().steer(wire::parse(frame)), FieldsAre(IsEmpty(), false, false, 7));
  }
}

TEST(Actions, AMirrorGetsTheWholeFrameAndLetsTheSearchGoOn) {
  TableOf table("vxlan actions=mirror:1\nvxlan actions=tag:3,decap,qp:2,mirror:4");
  const Frame frame = ethernet(ipv4(vxlan(1, dns())));
  EXPECT_THAT(deliveries(table.reader().steer(wire::parse(frame))),
              ElementsAre(Delivery{Qpn{1}, 0, false}, Delivery{Qpn{2}, 3, true},
                          Delivery{Qpn{4}, 3, false}));
}

TEST(Fields, ARuleOnManyHeadersChecksThemAll) {
  const std::string terms =
      "eth.dst=02:00:00:00:00:02 eth.src=02:00:00:00:00:01 ipv6.src=2001:db8::1 "
      "ipv6.dst=2001:db8::2 vxlan.vni=1";
  EXPECT_TRUE(matches(terms, ethernet(ipv6(vxlan(1, dns())))));
  EXPECT_FALSE(matches(terms, ethernet(ipv6(vxlan(2, dns())))));
  EXPECT_NO_THROW(TableOf(terms + " actions=drop\n" + terms + "0 actions=qp:1"));
  EXPECT_THROW(TableOf(terms + " actions=drop\n" + terms + " actions=qp:1"), RuleError);
}

TEST(Burst, GivesEachFrameItsOwnVerdictInOrder) {
  TableOf table("type=sniffer actions=qp:1\nvxlan.vni=1/1 actions=drop");
  std::vector<Frame> frames(70);
  std::vector<wire::Packet> packets(frames.size());
  for (uint32_t vni = 0; vni < frames.size(); ++vni) {
    frames[vni] = ethernet(ipv4(vxlan(vni, dns())));
    packets[vni] = wire::parse(frames[vni]);
  }
  uint32_t next = 0;
  table.reader().steer_burst(packets, [&](const wire::Packet& packet, const Verdict& verdict) {
    EXPECT_EQ(packet.vxlan->vni.get(), next);
    EXPECT_EQ(verdict.dropped, next++ % 2 == 1);
    EXPECT_EQ(verdict.deliveries.size(), 1);
  });
  EXPECT_EQ(next, frames.size());
}

TEST(Replace, SwapsOneOwnersRulesAndLeavesTheOthers) {
  FlowTable table;
  table.replace(1, rules("priority=2 actions=qp:1"));
  table.replace(2, rules("udp actions=tag:1,qp:2\ntcp actions=drop"));
  const auto ids = table.replace(2, rules("udp actions=tag:2,qp:2"));
  const auto listed = table.list();
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0].id, ids.at(0));
  EXPECT_EQ(listed[0].rule->owner, 2);
  EXPECT_EQ(listed[1].rule->owner, 1);
  EXPECT_THAT(deliveries(table.reader().steer(wire::parse(dns()))),
              ElementsAre(Delivery{Qpn{2}, 2, false}));
}

TEST(Replace, ChangesNothingIfOneRuleIsRefused) {
  FlowTable table;
  table.replace(1, rules("tcp actions=tag:1,qp:1"));
  const auto ids = table.replace(2, rules("udp actions=tag:5,qp:2\nip actions=drop"));
  table.reader().steer(wire::parse(dns()));
  EXPECT_THAT([&] { table.replace(2, rules("udp actions=drop\ntcp actions=tag:2,qp:2")); },
              testing::Throws<RefusedRule>(testing::Property(&RefusedRule::index, 1)));
  EXPECT_EQ(table.size(), 3);
  EXPECT_THAT(deliveries(table.reader().steer(wire::parse(dns()))),
              ElementsAre(Delivery{Qpn{2}, 5, false}));
  EXPECT_EQ(table.hits(ids.at(0)).packets, 2);
}

TEST(Limits, AFullTableFindsEveryRuleAndRefusesOneMore) {
  const auto rule_for = [](uint32_t vni) {
    return Rule{.match = Match().require(field("vxlan.vni"), vni),
                .actions = {.tag = vni, .qp = Qpn{1}}};
  };
  FlowTable table;
  RuleId last = 0;
  for (uint32_t vni = 0; vni < FlowTable::kMaxRules; ++vni) last = table.add(rule_for(vni));
  const Frame inside = dns();
  for (uint32_t vni = 0; vni < FlowTable::kMaxRules; ++vni) {
    const Frame frame = ethernet(ipv4(vxlan(vni, inside)));
    ASSERT_THAT(deliveries(table.reader().steer(wire::parse(frame))),
                ElementsAre(Delivery{Qpn{1}, vni, false}));
  }
  EXPECT_THAT([&] { table.add(rule_for(0xffffff)); },
              ThrowsMessage<RuleError>(HasSubstr("limit of 131072 rules")));
  table.remove(last);
  EXPECT_THROW(table.remove(last), RuleError);
  EXPECT_NO_THROW(table.add(rule_for(0xffffff)));
}

TEST(Limits, OneMaskTooManyIsRefused) {
  const auto rule_for = [](uint32_t mask) {
    return Rule{.match = Match().require(field("vxlan.vni"), 0, mask)};
  };
  FlowTable table;
  for (uint32_t mask = 0; mask < Classifier::kMaxMasks; ++mask) table.add(rule_for(mask));
  EXPECT_THAT([&] { table.add(rule_for(0xffffff)); },
              ThrowsMessage<RuleError>(HasSubstr("limit of 4096 distinct masks")));
  EXPECT_EQ(table.size(), Classifier::kMaxMasks);
}

TEST(FlowTable, RulesThatDifferOnlyInWhatIsImpliedAreNotEqual) {
  TableOf table("udp tcp=0 actions=tag:1,qp:1\nudp actions=tag:2,qp:2");
  EXPECT_THAT(table.reader().steer(wire::parse(dns())).deliveries,
              ElementsAre(Delivery{Qpn{1}, 1}));
  table.remove(1);
  EXPECT_THAT(table.reader().steer(wire::parse(dns())).deliveries,
              ElementsAre(Delivery{Qpn{2}, 2}));
}

TEST(Trace, SaysWhyEarlierRulesMissedAndCountsNothing) {
  const TableOf table(
      "vxlan.vni=1 actions=drop\n"
      "udp.dport=80 actions=drop\n"
      "priority=1 ip actions=drop\n"
      "priority=1 udp actions=qp:1\n"
      "priority=2 actions=count");
  const Trace result = trace(table, wire::parse(dns()));
  EXPECT_THAT(
      result.steps,
      ElementsAre(FieldsAre(1, _, false, "wants tunnel=1, but the frame has tunnel=0"),
                  FieldsAre(2, _, false, "wants udp.dport=80, but the frame has udp.dport=53"),
                  FieldsAre(3, _, true, "")));
  EXPECT_TRUE(result.claimed && result.dropped);
  EXPECT_EQ(table.hits(3).packets, 0);
}

TEST(Trace, NamesTheOlderRuleThatHidesAnOverlappingOne) {
  const Trace result = trace(TableOf("ip actions=count\nudp actions=count"), wire::parse(dns()));
  EXPECT_THAT(result.steps.at(1), FieldsAre(2, _, false, HasSubstr("rule 1, which is older")));
}

TEST(Trace, LimitsTheMissesThatItExplainsButNotTheHits) {
  const TableOf table("tcp actions=drop\ngre actions=drop\nudp actions=drop");
  const Trace result = trace(table.list(), wire::parse(dns()), Path::kReceived, 1);
  EXPECT_THAT(result.steps, ElementsAre(FieldsAre(1, &table.rule(1), false, _),
                                        FieldsAre(3, &table.rule(3), true, "")));
  EXPECT_EQ(result.misses_omitted, 1);
}

// The key and the results are those of Microsoft's "Verifying the RSS Hash Calculation".
RssHash microsoft_hash(uint64_t fields) {
  return {from_hex("6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c"
                   "6a42b73bbeac01fa"),
          fields};
}

constexpr uint64_t kIpv4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4;
constexpr uint64_t kIpv6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6;
constexpr uint64_t kTcp = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP;
constexpr uint64_t kUdp = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP;

TEST(Rss, GivesThePublishedHashesOutsideAndInsideATunnel) {
  const struct {
    const char* source;
    const char* destination;
    uint16_t source_port;
    uint16_t destination_port;
    uint32_t of_addresses;
    uint32_t with_ports;
  } vectors[] = {
      {"66.9.149.187", "161.142.100.80", 2794, 1766, 0x323e8fc2, 0x51ccc178},
      {"199.92.111.2", "65.69.140.83", 14230, 4739, 0xd718262a, 0xc626b0ea},
      {"24.19.198.95", "12.22.207.184", 12898, 38024, 0xd2d0a5de, 0x5c2b394a},
      {"3ffe:2501:200:1fff::7", "3ffe:2501:200:3::1", 2794, 1766, 0x2cc18cd5, 0x40207d3d},
      {"3ffe:501:8::260:97ff:fe40:efab", "ff02::1", 14230, 4739, 0x0f0c461c, 0xdde51bbf},
  };
  for (const auto& vector : vectors) {
    const wire::IpRoute route{ip(vector.source), ip(vector.destination)};
    const uint64_t addresses = route.source.is_ipv4() ? kIpv4 : kIpv6;
    const Frame by_tcp =
        ethernet(datagram(tcp(vector.source_port, vector.destination_port), route));
    const Frame by_udp =
        ethernet(datagram(udp(vector.source_port, vector.destination_port), route));
    const Frame tunnelled = ethernet(ipv4(vxlan(1, by_udp)));
    EXPECT_EQ(microsoft_hash(addresses)(wire::parse(by_tcp)), vector.of_addresses);
    EXPECT_EQ(microsoft_hash(addresses | kTcp)(wire::parse(by_tcp)), vector.with_ports);
    EXPECT_EQ(microsoft_hash(addresses | kTcp)(wire::parse(by_udp)), vector.of_addresses);
    const RssHash inner = microsoft_hash(addresses | kUdp | IBV_RX_HASH_INNER);
    EXPECT_EQ(inner(wire::parse(tunnelled)), vector.with_ports);
    EXPECT_EQ(inner(wire::parse(by_udp)), 0);
  }
}

TEST(Rss, RefusesWhatItCannotHash) {
  EXPECT_THROW(microsoft_hash(kIpv4 | kIpv6), RuleError);
  EXPECT_THROW(microsoft_hash(kTcp | kUdp), RuleError);
  EXPECT_THROW(microsoft_hash(IBV_RX_HASH_IPSEC_SPI), RuleError);
  EXPECT_THROW(RssHash(Frame(39), kIpv4), RuleError);
}

}  // namespace
}  // namespace urnic::test
