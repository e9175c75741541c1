// What a sender computes: ICRCs, sequence numbers, headers and addresses.

#include <gtest/gtest.h>
#include <zlib.h>

#include <random>

#include "support/frames.h"
#include "wire/icrc.h"

namespace urnic::test {
namespace {

using wire::Psn;
using wire::Qpn;

/// The bits that the ICRC reads as ones, from the IP header through the BTH.
Frame variant_bits(bool ipv6) {
  const Frame ip = ipv6 ? joined(from_hex("0fffffff000000ff"), Frame(32))
                        : from_hex("00ff000000000000ff00ffff0000000000000000");
  return joined(ip, from_hex("000000000000ffff00000000ff00000000000000"));
}

uint32_t icrc_by_zlib(wire::Bytes datagram, bool ipv6) {
  constexpr size_t kLeadingOnes = 8;
  Frame input = joined(Frame(kLeadingOnes, 0xff), datagram.first(datagram.size() - 4));
  const Frame variant = variant_bits(ipv6);
  for (size_t i = 0; i < variant.size(); ++i) input[kLeadingOnes + i] |= variant[i];
  return crc32(0, input.data(), input.size());
}

TEST(Icrc, MatchesACnpFromAConnectX4) {
  const Frame headers =
      from_hex("45c2003c718c4000401191610a0011010a001201000012b7002800008100ffff4000011800000000");
  EXPECT_TRUE(wire::icrc_is_valid(joined(joined(headers, Frame(16)), from_hex("82fd002a"))));
}

TEST(Icrc, CoversThePadOfAUcSend) {
  const Frame datagram = from_hex(
      "45010040047840004011b4d5c0a80007c0a80007c00012b7002c00002460ffff000000d300cf1710"
      "4630818be28935d90e9a95505401be885e50000078f353f3");
  EXPECT_EQ(wire::compute_icrc(datagram), 0xf353f378);
  EXPECT_TRUE(wire::icrc_is_valid(datagram));
}

TEST(Icrc, AgreesWithZlibAtEveryLengthAndAlignment) {
  std::mt19937 random(1);
  Frame buffer(4300);
  std::ranges::generate(buffer, random);
  for (const bool ipv6 : {false, true}) {
    for (size_t offset = 0; offset < 64; ++offset) {
      buffer[offset] = ipv6 ? 0x60 : 0x45;
      const size_t shortest = variant_bits(ipv6).size() + wire::kIcrcBytes;
      for (size_t length = shortest; length <= 4200; length += length < 600 ? 1 : 61) {
        const wire::Bytes datagram(&buffer[offset], length);
        ASSERT_EQ(wire::compute_icrc(datagram), icrc_by_zlib(datagram, ipv6))
            << "offset " << offset << ", length " << length;
      }
    }
  }
}

TEST(Icrc, IgnoresExactlyTheBitsThatRoutersMayChange) {
  for (const bool is_ipv6 : {false, true}) {
    const Payload roce = ud_send(1, 2, 3, 4);
    Frame datagram = (is_ipv6 ? ipv6(roce) : ipv4(roce)).bytes;
    wire::write_icrc(datagram);
    Frame variant = variant_bits(is_ipv6);
    variant.resize(datagram.size());
    for (size_t bit = 4; bit < 8 * datagram.size(); ++bit) {  // the version selects the layout
      const uint8_t flip = 0x80 >> bit % 8;
      Frame changed = datagram;
      changed[bit / 8] ^= flip;
      EXPECT_EQ(wire::icrc_is_valid(changed), (variant[bit / 8] & flip) != 0) << "bit " << bit;
    }
  }
}

TEST(Psn, WrapsAt24Bits) {
  EXPECT_EQ(Psn(0xffffff) + 1, Psn(0));
  EXPECT_EQ(Psn(1) - 3, Psn(0xfffffe));
  EXPECT_EQ(Psn(0x1000005).value(), 5);
  EXPECT_EQ(Psn(2).since(Psn(0xfffffe)), 4);
  EXPECT_EQ(Psn(2).since(Psn(3)), 0xffffff);
}

TEST(Psn, OrdersHalfTheRangeBehindAndTheRestAhead) {
  for (const Psn psn : {Psn(0), Psn(0x7fffff), Psn(0x800000), Psn(0xffffff)}) {
    EXPECT_LT(psn - 1, psn);
    EXPECT_LT(psn - Psn::kHalfRange, psn);
    EXPECT_GT(psn + 1, psn);
    EXPECT_GT(psn + (Psn::kHalfRange - 1), psn);
  }
}

TEST(Pkey, NeedsOnePartitionAndAFullMember) {
  EXPECT_TRUE(wire::pkeys_match(0xffff, 0x7fff));
  EXPECT_FALSE(wire::pkeys_match(0x7fff, 0x7fff));
  EXPECT_FALSE(wire::pkeys_match(0xffff, 0x8001));
  EXPECT_FALSE(wire::pkeys_match(0x8000, 0x8000));
}

TEST(SourcePort, FollowsLinux) {
  EXPECT_EQ(wire::udp_port_for(0xabcde), 0xfcf4);
  EXPECT_EQ(wire::udp_port_for(wire::flow_label_for(Qpn{0x11}, Qpn{0x12})), 0xc132);
  EXPECT_EQ(wire::flow_label_for(Qpn{0xabcdef}, Qpn{0x123456}), 0xac3e3);
  EXPECT_EQ(wire::flow_label_for(Qpn{0x123456}, Qpn{0xabcdef}), 0xac3e3);
  EXPECT_EQ(wire::udp_port_for(0xac3e3), 0xc3c8);
}

void expect_stamps_match_built_headers(const wire::IpRoute& route, std::optional<uint16_t> tag) {
  const wire::RoceRoute stamper({mac("02:00:00:00:00:01"), mac("02:00:00:00:00:02"), tag}, route,
                                0xc123);
  for (size_t body = 16; body <= 4200; body += 4) {
    const Payload built = datagram(udp(0xc123, wire::kRocePort, Frame(body)), route);
    Frame expected = ethernet(tag ? vlan(*tag, built) : built);
    expected.resize(expected.size() - body);

    Frame stamped(wire::RoceRoute::kMaxBytes);
    stamped.resize(stamper.stamp(stamped.data(), body) - stamped.data());
    ASSERT_EQ(stamped, expected) << "body of " << body;
  }
  EXPECT_EQ(stamper.ip_offset(), tag ? 18 : 14);
}

TEST(RoceRoute, StampsWhatBuildingFromScratchGives) {
  for (const auto tag : {std::optional<uint16_t>(), std::optional<uint16_t>(0x6005)}) {
    expect_stamps_match_built_headers({ip("2001:db8::1"), ip("2001:db8::2"), 0x6a, 9, 0xabcde},
                                      tag);
    // These hop limits spread the template's checksum over its range, so that some updates carry.
    for (unsigned hops = 1; hops < 256; hops += 15) {
      expect_stamps_match_built_headers(
          {ip("192.0.2.1"), ip("192.0.2.2"), 0x6a, static_cast<uint8_t>(hops)}, tag);
    }
  }
}

TEST(Checksum, PadsAnOddLengthWithZero) {
  EXPECT_EQ(wire::Checksum().add(from_hex("0001f203f4f5f6f7")).finish(), 0x220d);
  EXPECT_EQ(wire::Checksum().add(from_hex("0001f2")).finish(), 0x0dfe);
}

TEST(Address, ParsesAndPrints) {
  EXPECT_EQ(mac("02-AB-00-00-00-0f").to_string(), "02:ab:00:00:00:0f");
  EXPECT_EQ(ip("192.0.2.1"), ip("::ffff:192.0.2.1"));
  EXPECT_EQ(ip("192.0.2.1").to_string(), "192.0.2.1");
  EXPECT_EQ(ip("2001:DB8:0::1").to_string(), "2001:db8::1");
}

TEST(Address, RefusesMalformedText) {
  for (const char* text : {"", "02:00:00:00:00", "02:00:00:00:00:0g", "02.00.00.00.00.01"}) {
    EXPECT_FALSE(wire::MacAddress::parse(text)) << text;
  }
  for (const char* text : {"", "192.0.2", "192.0.2.256", "2001:db8:::1", "192.0.2.1 "}) {
    EXPECT_FALSE(wire::IpAddress::parse(text)) << text;
  }
}

TEST(Address, DerivesLinkLocalAndGroupAddresses) {
  EXPECT_EQ(wire::IpAddress::link_local(mac("02:00:c0:00:02:01")), ip("fe80::c0ff:fe00:201"));
  EXPECT_EQ(ip("234.192.0.2").multicast_mac(), mac("01:00:5e:40:00:02"));
  EXPECT_EQ(ip("2001:db8::12:3456").solicited_node(), ip("ff02::1:ff12:3456"));
  EXPECT_EQ(ip("ff02::1:ff12:3456").multicast_mac(), mac("33:33:ff:12:34:56"));
  EXPECT_TRUE(ip("239.1.1.1").is_multicast());
  EXPECT_FALSE(ip("240.0.0.1").is_multicast());
  EXPECT_TRUE(ip("0.0.0.0").is_unspecified());
}

}  // namespace
}  // namespace urnic::test
