// Builds frames from the inside out: `ethernet(ipv4(udp(5000, 53)))`.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "wire/checksum.h"
#include "wire/packet.h"
#include "wire/route.h"

namespace urnic::test {

using Frame = std::vector<uint8_t>;

/// Bytes, with the IP protocol or EtherType that announces them.
struct Payload {
  uint16_t type;
  Frame bytes;
};

inline wire::IpAddress ip(std::string_view text) { return wire::IpAddress::parse(text).value(); }
inline wire::MacAddress mac(std::string_view text) { return wire::MacAddress::parse(text).value(); }

inline Frame from_hex(std::string_view digits) {
  Frame bytes;
  for (size_t i = 0; i < digits.size(); i += 2) {
    bytes.push_back(std::stoi(std::string(digits.substr(i, 2)), nullptr, 16));
  }
  return bytes;
}

inline Frame joined(wire::Bytes front, wire::Bytes back) {
  Frame bytes(front.size() + back.size());
  std::ranges::copy(back, std::ranges::copy(front, bytes.begin()).out);
  return bytes;
}

template <typename Header>
Frame behind(const Header& header, const Frame& body) {
  return joined(wire::bytes_of(header), body);
}

inline Payload udp(uint16_t source, uint16_t destination, const Frame& body = {}) {
  const wire::UdpHeader header{wire::Be16(source), wire::Be16(destination),
                               wire::Be16(sizeof(wire::UdpHeader) + body.size()), wire::Be16(0)};
  return {wire::kProtocolUdp, behind(header, body)};
}

inline Payload tcp(uint16_t source, uint16_t destination) {
  const wire::TcpHeader header{.source_port = wire::Be16(source),
                               .destination_port = wire::Be16(destination),
                               .offset_and_flags = wire::Be16(0x5000)};
  return {wire::kProtocolTcp, behind(header, {})};
}

inline Payload vxlan(uint32_t vni, const Frame& inner) {
  const wire::VxlanHeader header{.flags = wire::VxlanHeader::kVniValid, .vni = wire::Be24(vni)};
  return udp(0xc000, wire::kVxlanPort, behind(header, inner));
}

inline Payload gre(uint32_t key, const Payload& inner) {
  const wire::GreHeader header{wire::Be16(wire::GreHeader::kHasKey), wire::Be16(inner.type)};
  return {wire::kProtocolGre, behind(header, behind(wire::Be32(key), inner.bytes))};
}

/// An empty UD SEND, with zeros in place of its ICRC.
inline Payload ud_send(uint32_t destination_qp, uint32_t psn, uint32_t qkey, uint32_t source_qp) {
  const wire::Bth bth{.opcode = wire::make_opcode(wire::Service::kUd, wire::Code::kSendOnly),
                      .pkey = wire::Be16(wire::kDefaultPkey),
                      .destination_qp = wire::Be24(destination_qp),
                      .psn = wire::Be24(psn)};
  const wire::Deth deth{.qkey = wire::Be32(qkey), .source_qp = wire::Be24(source_qp)};
  return udp(0xc000, wire::kRocePort, behind(bth, behind(deth, Frame(wire::kIcrcBytes))));
}

inline Payload datagram(const Payload& payload, const wire::IpRoute& route) {
  std::array<uint8_t, sizeof(wire::Ipv6Header)> header{};
  uint8_t* end = header.data();
  wire::put_ip(end, route, payload.type, payload.bytes.size());
  return {route.ether_type(), joined({header.data(), end}, payload.bytes)};
}

inline Payload ipv4(const Payload& payload, std::string_view source = "192.0.2.1",
                    std::string_view destination = "192.0.2.2") {
  return datagram(payload, {ip(source), ip(destination)});
}

inline Payload ipv6(const Payload& payload, std::string_view source = "2001:db8::1",
                    std::string_view destination = "2001:db8::2") {
  return datagram(payload, {ip(source), ip(destination)});
}

/// Applies `edit(wire::Ipv4Header&)` and puts the checksum right.
template <typename Edit>
Payload edited_ipv4(Payload datagram, Edit edit) {
  auto& header = *reinterpret_cast<wire::Ipv4Header*>(datagram.bytes.data());
  edit(header);
  header.checksum.set(0);
  header.checksum.set(
      wire::Checksum().add({datagram.bytes.data(), header.header_bytes()}).finish());
  return datagram;
}

inline Payload ipv4_fragment(const Payload& payload, uint16_t flags_and_offset) {
  return edited_ipv4(ipv4(payload), [&](wire::Ipv4Header& header) {
    header.flags_and_offset.set(flags_and_offset);
  });
}

/// With one word of no-operation options.
inline Payload ipv4_with_options(const Payload& payload) {
  return edited_ipv4(ipv4({payload.type, joined(Frame(4, 1), payload.bytes)}),
                     [](wire::Ipv4Header& header) { ++header.version_and_length; });
}

/// An IPv6 extension header of `units` times eight bytes.
inline Payload extension(uint8_t type, uint8_t units, const Payload& payload) {
  Frame header(size_t{units} * 8);
  header.at(0) = payload.type;
  header.at(1) = units - 1;
  return {type, joined(header, payload.bytes)};
}

inline Payload vlan(uint16_t control, const Payload& payload,
                    uint16_t ether_type = wire::kEtherTypeVlan) {
  const wire::VlanTag tag{wire::Be16(control), wire::Be16(payload.type)};
  return {ether_type, behind(tag, payload.bytes)};
}

inline Frame ethernet(const Payload& payload, std::string_view destination = "02:00:00:00:00:02") {
  const wire::EthernetHeader header{mac(destination), mac("02:00:00:00:00:01"),
                                    wire::Be16(payload.type)};
  return behind(header, payload.bytes);
}

inline Frame dns() { return ethernet(ipv4(udp(1, 53))); }

}  // namespace urnic::test
