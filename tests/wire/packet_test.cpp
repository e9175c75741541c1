#include "wire/packet.h"

#include <gtest/gtest.h>

#include <filesystem>

#include "support/frames.h"
#include "support/pcap.h"
#include "wire/icrc.h"

namespace urnic::test {
namespace {

using wire::Defect;
using wire::Packet;
using wire::parse;

constexpr uint8_t kHopByHop = 0;
constexpr uint8_t kRouting = 43;
constexpr uint8_t kFragment = 44;
constexpr uint8_t kDestinationOptions = 60;

Defect defect_of(const Payload& payload) { return parse(ethernet(payload)).outer.defect; }

/// A UD SEND with one byte of its UDP datagram changed.
Payload roce_with(size_t offset, uint8_t value) {
  Payload packet = ud_send(1, 2, 3, 4);
  packet.bytes.at(offset) = value;
  return ipv4(packet);
}

TEST(Captures, EveryRocePacketParsesAndItsIcrcIsRebuilt) {
  unsigned packets = 0;
  unsigned over_ipv6 = 0;
  for (const auto& file : std::filesystem::directory_iterator(URNIC_TEST_DATA "/captures")) {
    if (file.path().extension() != ".pcap") continue;
    SCOPED_TRACE(file.path());
    for (const Frame& frame : read_capture(file.path().stem())) {
      const wire::Headers headers = parse(frame).outer;
      ASSERT_EQ(headers.defect, Defect::kNone);
      if (headers.udp == nullptr) continue;  // IGMP
      ASSERT_TRUE(headers.is_roce());
      EXPECT_TRUE(wire::icrc_is_valid(headers.roce.datagram));

      const Frame original(headers.roce.datagram.begin(), headers.roce.datagram.end());
      Frame rebuilt = original;
      std::fill(rebuilt.end() - wire::kIcrcBytes, rebuilt.end(), 0);
      wire::write_icrc(rebuilt);
      EXPECT_EQ(rebuilt, original);
      ++packets;
      over_ipv6 += headers.roce.is_ipv6() ? 1 : 0;
    }
  }
  EXPECT_EQ(packets, 336);
  EXPECT_EQ(over_ipv6, 65);
}

TEST(Captures, ExtensionHeadersAreFoundWhereRxePutsThem) {
  const auto writes = read_capture("rdma-write");
  const wire::RocePacket write = parse(writes.at(0)).outer.roce;
  EXPECT_EQ(write.source(), ip("192.0.2.1"));
  EXPECT_EQ(write.reth().length.get(), 4096);
  EXPECT_EQ(write.payload.size(), 1024);

  const auto naks = read_capture("nak-remote-access");
  EXPECT_EQ(parse(naks.back()).outer.roce.aeth().syndrome, 0x62);

  const auto immediates = read_capture("immediate");
  EXPECT_EQ(parse(immediates.at(0)).outer.roce.immediate().bytes,
            (std::array<uint8_t, 4>{0x11, 0x22, 0x33, 0x44}));

  const auto requests = read_capture("cm-reject");
  EXPECT_EQ(parse(requests.at(0)).outer.roce.deth().qkey.get(), 0x80010000);
}

TEST(Parser, ReportsEveryTruncationOfAFrame) {
  const Payload roce = ud_send(1, 2, 3, 4);
  for (const Frame& whole :
       {ethernet(ipv4(roce)), ethernet(vlan(1, vlan(2, ipv6(roce)))),
        ethernet(ipv4_with_options(tcp(1, 2))), ethernet(ipv6(extension(kRouting, 2, udp(1, 2)))),
        ethernet(ipv4(vxlan(1, ethernet(ipv4(roce)))))}) {
    ASSERT_EQ(parse(whole).outer.defect, Defect::kNone);
    for (auto end = whole.begin(); end != whole.end(); ++end) {
      const Frame cut(whole.begin(), end);  // a copy, so that a sanitizer sees any over-read
      const Packet packet = parse(cut);
      EXPECT_EQ(packet.outer.defect, Defect::kTruncated) << cut.size();
      EXPECT_FALSE(packet.outer.is_roce());
    }
  }
}

TEST(Parser, FindsTheIcrcFromTheUdpLengthNotTheFrameLength) {
  const Payload sent = ipv4(ud_send(1, 2, 3, 4));
  const Frame padded = joined(ethernet(sent), Frame(7, 0xee));
  const wire::RocePacket roce = parse(padded).outer.roce;
  EXPECT_EQ(roce.datagram.size(), sent.bytes.size());
  EXPECT_TRUE(roce.payload.empty());
}

TEST(Parser, NamesEachDefect) {
  Payload bad_checksum = ipv4(udp(1, 2));
  bad_checksum.bytes.at(10) ^= 1;
  EXPECT_EQ(defect_of(bad_checksum), Defect::kBadIpHeader);
  EXPECT_EQ(defect_of(edited_ipv4(ipv4(udp(1, 2)), [](auto& ip) { ip.version_and_length = 0x44; })),
            Defect::kBadIpHeader);
  EXPECT_EQ(defect_of({wire::kEtherTypeIpv6, ipv4(tcp(1, 2)).bytes}), Defect::kBadIpHeader);
  EXPECT_EQ(defect_of(roce_with(5, 7)), Defect::kBadUdpLength);
  EXPECT_EQ(defect_of(roce_with(5, 200)), Defect::kBadUdpLength);
  EXPECT_EQ(defect_of(roce_with(8, 0x15)), Defect::kUnknownOpcode);
  EXPECT_EQ(defect_of(roce_with(9, 0x01)), Defect::kBadRoceVersion);
  EXPECT_EQ(defect_of(roce_with(9, 0x10)), Defect::kBadRoceLength);  // a pad, but no payload
  EXPECT_EQ(defect_of(ipv4(udp(1, wire::kRocePort, Frame(8)))), Defect::kBadRoceLength);
  EXPECT_EQ(defect_of(ipv4(udp(1, wire::kRocePort, Frame(17)))), Defect::kBadRoceLength);
}

TEST(Parser, ReadsPortsButNoRoceBehindAWrongIpChecksumOrLength) {
  Payload bad_checksum = ipv4(ud_send(1, 2, 3, 4));
  bad_checksum.bytes.at(10) ^= 1;
  Payload too_long = ipv6(ud_send(1, 2, 3, 4));
  too_long.bytes.at(5) += 40;
  for (const Frame& frame : {ethernet(bad_checksum), ethernet(too_long)}) {
    const wire::Headers headers = parse(frame).outer;
    EXPECT_NE(headers.defect, Defect::kNone);
    ASSERT_NE(headers.udp, nullptr);
    EXPECT_EQ(headers.udp->destination_port.get(), wire::kRocePort);
    EXPECT_FALSE(headers.is_roce());
  }
}

TEST(Parser, FindsPortsBehindOptionsAndExtensionHeaders) {
  const Payload extended = extension(
      kHopByHop, 1, extension(kRouting, 3, extension(kDestinationOptions, 2, udp(1, 53))));
  for (const Frame& frame : {ethernet(ipv4_with_options(udp(1, 53))), ethernet(ipv6(extended))}) {
    const wire::Headers headers = parse(frame).outer;
    EXPECT_EQ(headers.protocol, wire::kProtocolUdp);
    ASSERT_NE(headers.udp, nullptr);
    EXPECT_EQ(headers.udp->destination_port.get(), 53);
  }
}

TEST(Parser, RefusesRoceBehindOptionsAndExtensionHeaders) {
  const Payload roce = ud_send(1, 2, 3, 4);
  EXPECT_EQ(defect_of(ipv4_with_options(roce)), Defect::kRoceWithOptions);
  EXPECT_EQ(defect_of(ipv6(extension(kHopByHop, 1, roce))), Defect::kRoceWithOptions);
}

TEST(Parser, ReportsAnExtensionHeaderLongerThanItsDatagram) {
  Payload extended = extension(kRouting, 1, udp(1, 2));
  extended.bytes.at(1) = 2;
  EXPECT_EQ(defect_of(ipv6(extended)), Defect::kTruncated);
}

TEST(Parser, GivesAFragmentAProtocolButNoPortsOrTunnel) {
  const Payload tunnel = vxlan(1, ethernet(ipv4(udp(1, 2))));
  for (const Frame& frame :
       {ethernet(ipv4_fragment(tunnel, wire::Ipv4Header::kMoreFragments)),
        ethernet(ipv4_fragment(tunnel, 185)), ethernet(ipv6(extension(kFragment, 1, tunnel)))}) {
    const Packet packet = parse(frame);
    EXPECT_TRUE(packet.outer.fragment);
    EXPECT_EQ(packet.outer.defect, Defect::kNone);
    EXPECT_EQ(packet.outer.protocol, wire::kProtocolUdp);
    EXPECT_EQ(packet.outer.udp, nullptr);
    EXPECT_EQ(packet.vxlan, nullptr);
  }
}

TEST(Parser, SkipsTwoVlanTagsAndKeepsTheOutermost) {
  const Frame frame = ethernet(vlan(0x2064, vlan(7, ipv4(udp(1, 2))), wire::kEtherTypeServiceVlan));
  const wire::Headers headers = parse(frame).outer;
  EXPECT_EQ(headers.vlan_count, 2);
  EXPECT_EQ(headers.vlan->id(), 100);
  EXPECT_NE(headers.udp, nullptr);
}

TEST(Parser, StopsAtAThirdVlanTag) {
  const Frame frame = ethernet(vlan(1, vlan(2, vlan(3, ipv4(udp(1, 2))))));
  EXPECT_EQ(parse(frame).outer.ether_type, wire::kEtherTypeVlan);
  EXPECT_FALSE(parse(frame).outer.is_ip());
}

TEST(Parser, KeepsTheOuterHeadersOfATruncatedTunnel) {
  const Frame inner = ethernet(ipv4(udp(1, 2)));
  const Frame whole = behind(wire::VxlanHeader{.flags = wire::VxlanHeader::kVniValid}, inner);
  for (auto end = whole.begin(); end != whole.end(); ++end) {
    const Frame cut(whole.begin(), end);
    const Frame frame = ethernet(ipv4(udp(1, wire::kVxlanPort, cut)));
    const Packet packet = parse(frame);
    EXPECT_EQ(packet.outer.defect, Defect::kNone);
    EXPECT_EQ(packet.inner.defect, Defect::kTruncated);
    EXPECT_EQ(packet.vxlan != nullptr, cut.size() >= sizeof(wire::VxlanHeader));
    EXPECT_EQ(packet.inner.udp, nullptr);
  }
}

TEST(Parser, OpensOnlyTheFirstOfNestedTunnels) {
  const Frame inner = ethernet(ipv4(vxlan(2, ethernet(ipv4(udp(1, 53))))));
  const Frame frame = ethernet(ipv6(vxlan(1, inner)));
  const Packet packet = parse(frame);
  EXPECT_EQ(packet.vxlan->vni.get(), 1);
  EXPECT_EQ(packet.inner.udp->destination_port.get(), wire::kVxlanPort);
  EXPECT_TRUE(std::ranges::equal(packet.tunnel_payload, inner));
}

TEST(Parser, TreatsVxlanWithoutItsVniFlagAsPlainUdp) {
  Payload tunnel = vxlan(1, ethernet(ipv4(udp(1, 2))));
  tunnel.bytes.at(sizeof(wire::UdpHeader)) = 0;
  const Frame frame = ethernet(ipv4(tunnel));
  EXPECT_EQ(parse(frame).vxlan, nullptr);
  EXPECT_EQ(parse(frame).inner.ethernet, nullptr);
}

TEST(Parser, OpensGreWithOrWithoutAnInnerEthernetHeader) {
  const Payload inner = ipv6(tcp(1, 80));
  for (const bool bridged : {false, true}) {
    const Frame frame =
        ethernet(ipv4(gre(9, bridged ? Payload{wire::kEtherTypeBridged, ethernet(inner)} : inner)));
    const Packet packet = parse(frame);
    EXPECT_EQ(packet.gre_key->get(), 9);
    EXPECT_EQ(packet.inner.ethernet != nullptr, bridged);
    EXPECT_EQ(packet.inner.tcp->destination_port.get(), 80);
  }
}

TEST(Parser, ReportsAGreHeaderThatLacksItsKey) {
  const Frame frame = ethernet(ipv4({wire::kProtocolGre, from_hex("20000800")}));
  EXPECT_EQ(parse(frame).gre, nullptr);
  EXPECT_EQ(parse(frame).inner.defect, Defect::kTruncated);
}

}  // namespace
}  // namespace urnic::test
