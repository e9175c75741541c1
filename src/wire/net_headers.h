// Ethernet, IP and tunnel headers, laid out as on the wire.
#pragma once

#include <cstdint>

#include "wire/address.h"
#include "wire/bytes.h"

namespace urnic::wire {

inline constexpr uint16_t kEtherTypeIpv4 = 0x0800;
inline constexpr uint16_t kEtherTypeArp = 0x0806;
inline constexpr uint16_t kEtherTypeBridged = 0x6558;  // Ethernet inside GRE
inline constexpr uint16_t kEtherTypeVlan = 0x8100;
inline constexpr uint16_t kEtherTypeIpv6 = 0x86dd;
inline constexpr uint16_t kEtherTypeServiceVlan = 0x88a8;

inline constexpr uint8_t kProtocolIcmp = 1;
inline constexpr uint8_t kProtocolTcp = 6;
inline constexpr uint8_t kProtocolUdp = 17;
inline constexpr uint8_t kProtocolGre = 47;
inline constexpr uint8_t kProtocolIcmpv6 = 58;

inline constexpr uint16_t kVxlanPort = 4789;
inline constexpr uint16_t kRocePort = 4791;

struct EthernetHeader {
  MacAddress destination;
  MacAddress source;
  Be16 ether_type;
};
static_assert(sizeof(EthernetHeader) == 14);

/// What follows a VLAN EtherType.
struct VlanTag {
  Be16 control;  // priority(3) drop-eligible(1) id(12)
  Be16 ether_type;

  [[nodiscard]] uint16_t id() const { return control.get() & 0xfff; }
};
static_assert(sizeof(VlanTag) == 4);

// The low bits of the type of service or traffic class.
inline constexpr uint8_t kEcnMask = 3;
inline constexpr uint8_t kEcnCapable = 2;  ///< ECT(0)
inline constexpr uint8_t kEcnCongested = 3;

struct Ipv4Header {
  static constexpr uint8_t kVersionWithoutOptions = 0x45;
  static constexpr uint16_t kDontFragment = 0x4000;
  static constexpr uint16_t kMoreFragments = 0x2000;
  static constexpr uint16_t kOffsetMask = 0x1fff;

  uint8_t version_and_length;
  uint8_t tos;
  Be16 total_length;
  Be16 id;
  Be16 flags_and_offset;
  uint8_t ttl;
  uint8_t protocol;
  Be16 checksum;
  Ipv4Bytes source;
  Ipv4Bytes destination;

  [[nodiscard]] unsigned version() const { return version_and_length >> 4; }
  [[nodiscard]] size_t header_bytes() const { return size_t{version_and_length & 0xfU} * 4; }
};
static_assert(sizeof(Ipv4Header) == 20);

struct Ipv6Header {
  static constexpr uint32_t kFlowLabelMask = 0xfffff;

  Be32 version_class_label;
  Be16 payload_length;
  uint8_t next_header;
  uint8_t hop_limit;
  IpAddress source;
  IpAddress destination;

  [[nodiscard]] unsigned version() const { return version_class_label.get() >> 28; }
  [[nodiscard]] uint8_t traffic_class() const { return version_class_label.get() >> 20; }
  [[nodiscard]] uint32_t flow_label() const { return version_class_label.get() & kFlowLabelMask; }
};
static_assert(sizeof(Ipv6Header) == 40);

struct UdpHeader {
  Be16 source_port;
  Be16 destination_port;
  Be16 length;
  Be16 checksum;
};
static_assert(sizeof(UdpHeader) == 8);

struct TcpHeader {
  Be16 source_port;
  Be16 destination_port;
  Be32 sequence;
  Be32 acknowledgement;
  Be16 offset_and_flags;
  Be16 window;
  Be16 checksum;
  Be16 urgent_pointer;
};
static_assert(sizeof(TcpHeader) == 20);

struct VxlanHeader {
  static constexpr uint8_t kVniValid = 0x08;

  uint8_t flags;
  Be24 reserved;
  Be24 vni;
  uint8_t reserved_after_vni;
};
static_assert(sizeof(VxlanHeader) == 8);

/// The fixed part of GRE. Each of the three flags adds a 32-bit word after it, in this order.
struct GreHeader {
  static constexpr uint16_t kHasChecksum = 0x8000;
  static constexpr uint16_t kHasKey = 0x2000;
  static constexpr uint16_t kHasSequence = 0x1000;

  Be16 flags_and_version;
  Be16 protocol;
};
static_assert(sizeof(GreHeader) == 4);

}  // namespace urnic::wire
