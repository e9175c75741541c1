#include "wire/packet.h"

#include <algorithm>

#include "wire/checksum.h"

namespace urnic::wire {
namespace {

constexpr unsigned kMaxVlanTags = 2;

/// The first eight bytes of an IPv6 extension header.
struct Ipv6Extension {
  static constexpr uint8_t kHopByHop = 0;
  static constexpr uint8_t kRouting = 43;
  static constexpr uint8_t kFragment = 44;
  static constexpr uint8_t kDestinationOptions = 60;

  static bool is(uint8_t protocol) {
    return protocol == kHopByHop || protocol == kRouting || protocol == kFragment ||
           protocol == kDestinationOptions;
  }

  uint8_t next_header;
  uint8_t further_units;
  std::array<uint8_t, 6> content;
};

Bytes udp_payload(const Headers& headers) {
  return headers.ip_payload.first(headers.udp->length.get()).subspan(sizeof(UdpHeader));
}

Defect parse_roce(Headers& headers) {
  const uint8_t* ip = headers.ether_payload.data();
  const size_t ip_bytes = headers.ipv6 != nullptr ? sizeof(Ipv6Header) : sizeof(Ipv4Header);
  if (headers.ip_payload.data() != ip + ip_bytes) return Defect::kRoceWithOptions;

  const Bytes body = udp_payload(headers);
  Bytes rest = body;
  const auto* bth = take<Bth>(rest);
  if (bth == nullptr) return Defect::kBadRoceLength;
  if (bth->version() != 0) return Defect::kBadRoceVersion;
  const OpcodeInfo& info = opcode_info(bth->opcode);
  if (info.operation == Operation::kUnknown) return Defect::kUnknownOpcode;
  const size_t overhead = info.header_bytes + bth->pad_bytes() + kIcrcBytes;
  if (body.size() < overhead || body.size() % 4 != 0) return Defect::kBadRoceLength;

  headers.roce = {.datagram = {ip, ip_bytes + sizeof(UdpHeader) + body.size()},
                  .bth = bth,
                  .info = &info,
                  .payload = body.subspan(info.header_bytes, body.size() - overhead)};
  return Defect::kNone;
}

Defect parse_ip_payload(Headers& headers) {
  if (headers.fragment) return Defect::kNone;
  Bytes rest = headers.ip_payload;
  if (headers.protocol == kProtocolTcp) {
    headers.tcp = take<TcpHeader>(rest);
    return headers.tcp != nullptr ? Defect::kNone : Defect::kTruncated;
  }
  if (headers.protocol != kProtocolUdp) return Defect::kNone;

  const auto* udp = take<UdpHeader>(rest);
  if (udp == nullptr) return Defect::kTruncated;
  const size_t length = udp->length.get();
  if (length < sizeof(UdpHeader) || length > headers.ip_payload.size()) {
    return Defect::kBadUdpLength;
  }
  headers.udp = udp;
  const bool is_roce = udp->destination_port.get() == kRocePort && headers.defect == Defect::kNone;
  return is_roce ? parse_roce(headers) : Defect::kNone;
}

/// Keeps the first defect. A wrong IP length or checksum leaves the headers readable, so parsing
/// goes on and rules can match them, as they do in hardware.
void note_flaw(Headers& headers, Defect defect) {
  if (headers.defect == Defect::kNone) headers.defect = defect;
}

Defect parse_ipv4(Headers& headers) {
  const Bytes datagram = headers.ether_payload;
  Bytes rest = datagram;
  const auto* ip = take<Ipv4Header>(rest);
  if (ip == nullptr) return Defect::kTruncated;
  const size_t length = ip->total_length.get();
  if (ip->version() != 4 || ip->header_bytes() < sizeof(Ipv4Header) ||
      length < ip->header_bytes()) {
    return Defect::kBadIpHeader;
  }
  if (ip->header_bytes() > datagram.size()) return Defect::kTruncated;
  if (length > datagram.size()) note_flaw(headers, Defect::kTruncated);
  Checksum sum;
  sum.add(bytes_of(*ip));
  if (ip->header_bytes() != sizeof(Ipv4Header))
    sum.add(rest.first(ip->header_bytes() - sizeof(Ipv4Header)));
  if (sum.finish() != 0) {
    note_flaw(headers, Defect::kBadIpHeader);
  }

  headers.ipv4 = ip;
  headers.protocol = ip->protocol;
  headers.fragment =
      (ip->flags_and_offset.get() & (Ipv4Header::kMoreFragments | Ipv4Header::kOffsetMask)) != 0;
  headers.ip_payload =
      datagram.first(std::min(length, datagram.size())).subspan(ip->header_bytes());
  return parse_ip_payload(headers);
}

Defect parse_ipv6(Headers& headers) {
  Bytes rest = headers.ether_payload;
  const auto* ip = take<Ipv6Header>(rest);
  if (ip == nullptr) return Defect::kTruncated;
  if (ip->version() != 6) return Defect::kBadIpHeader;
  if (ip->payload_length.get() > rest.size()) note_flaw(headers, Defect::kTruncated);
  rest = rest.first(std::min<size_t>(ip->payload_length.get(), rest.size()));

  headers.ipv6 = ip;
  headers.protocol = ip->next_header;
  while (Ipv6Extension::is(headers.protocol) && !headers.fragment) {
    const auto* extension = take<Ipv6Extension>(rest);
    if (extension == nullptr) return Defect::kTruncated;
    headers.fragment = headers.protocol == Ipv6Extension::kFragment;
    const size_t further = headers.fragment ? 0 : extension->further_units * sizeof(Ipv6Extension);
    if (further > rest.size()) return Defect::kTruncated;
    rest = rest.subspan(further);
    headers.protocol = extension->next_header;
  }
  headers.ip_payload = rest;
  return parse_ip_payload(headers);
}

Defect parse_ether_payload(Headers& headers, uint16_t ether_type, Bytes payload) {
  headers.ether_type = ether_type;
  headers.ether_payload = payload;
  if (ether_type == kEtherTypeIpv4) return parse_ipv4(headers);
  if (ether_type == kEtherTypeIpv6) return parse_ipv6(headers);
  return Defect::kNone;
}

Defect parse_ethernet(Headers& headers, Bytes rest) {
  headers.ethernet = take<EthernetHeader>(rest);
  if (headers.ethernet == nullptr) return Defect::kTruncated;
  uint16_t ether_type = headers.ethernet->ether_type.get();
  while ((ether_type == kEtherTypeVlan || ether_type == kEtherTypeServiceVlan) &&
         headers.vlan_count < kMaxVlanTags) {
    const auto* tag = take<VlanTag>(rest);
    if (tag == nullptr) return Defect::kTruncated;
    if (headers.vlan_count++ == 0) headers.vlan = tag;
    ether_type = tag->ether_type.get();
  }
  return parse_ether_payload(headers, ether_type, rest);
}

Defect parse_vxlan(Packet& packet) {
  Bytes rest = udp_payload(packet.outer);
  const auto* vxlan = take<VxlanHeader>(rest);
  if (vxlan == nullptr) return Defect::kTruncated;
  if ((vxlan->flags & VxlanHeader::kVniValid) == 0) return Defect::kNone;
  packet.vxlan = vxlan;
  packet.tunnel_payload = rest;
  return parse_ethernet(packet.inner, rest);
}

Defect parse_gre(Packet& packet) {
  Bytes rest = packet.outer.ip_payload;
  const auto* gre = take<GreHeader>(rest);
  if (gre == nullptr) return Defect::kTruncated;
  const Be32* key = nullptr;
  for (const uint16_t flag :
       {GreHeader::kHasChecksum, GreHeader::kHasKey, GreHeader::kHasSequence}) {
    if ((gre->flags_and_version.get() & flag) == 0) continue;
    const auto* word = take<Be32>(rest);
    if (word == nullptr) return Defect::kTruncated;
    if (flag == GreHeader::kHasKey) key = word;
  }
  packet.gre = gre;
  packet.gre_key = key;
  packet.tunnel_payload = rest;
  if (gre->protocol.get() == kEtherTypeBridged) return parse_ethernet(packet.inner, rest);
  return parse_ether_payload(packet.inner, gre->protocol.get(), rest);
}

}  // namespace

[[gnu::flatten]] Packet parse(Bytes frame) {
  Packet packet;
  packet.frame = frame;
  Headers& outer = packet.outer;
  note_flaw(outer, parse_ethernet(outer, frame));
  if (outer.udp != nullptr && outer.udp->destination_port.get() == kVxlanPort) {
    note_flaw(packet.inner, parse_vxlan(packet));
  } else if (outer.protocol == kProtocolGre && !outer.fragment) {
    note_flaw(packet.inner, parse_gre(packet));
  }
  return packet;
}

}  // namespace urnic::wire
