#include "wire/route.h"

#include "wire/checksum.h"

namespace urnic::wire {

void put_ethernet(uint8_t*& cursor, const LinkRoute& link, uint16_t ether_type) {
  put(cursor,
      EthernetHeader{link.destination, link.source, Be16(link.vlan ? kEtherTypeVlan : ether_type)});
  if (link.vlan) put(cursor, VlanTag{Be16(*link.vlan), Be16(ether_type)});
}

void put_ip(uint8_t*& cursor, const IpRoute& ip, uint8_t protocol, size_t payload_bytes) {
  if (!ip.source.is_ipv4()) {
    const uint32_t first_word =
        6U << 28 | uint32_t{ip.traffic_class} << 20 | (ip.flow_label & Ipv6Header::kFlowLabelMask);
    put(cursor, Ipv6Header{.version_class_label = Be32(first_word),
                           .payload_length = Be16(payload_bytes),
                           .next_header = protocol,
                           .hop_limit = ip.hop_limit,
                           .source = ip.source,
                           .destination = ip.destination});
    return;
  }
  Ipv4Header header{.version_and_length = Ipv4Header::kVersionWithoutOptions,
                    .tos = ip.traffic_class,
                    .total_length = Be16(sizeof(Ipv4Header) + payload_bytes),
                    .id = Be16(0),
                    .flags_and_offset = Be16(Ipv4Header::kDontFragment),
                    .ttl = ip.hop_limit,
                    .protocol = protocol,
                    .checksum = Be16(0),
                    .source = ip.source.ipv4(),
                    .destination = ip.destination.ipv4()};
  header.checksum.set(Checksum().add(bytes_of(header)).finish());
  put(cursor, header);
}

uint16_t udp_port_for(uint32_t flow_label) {
  return 0xc000 | ((flow_label ^ (flow_label & Ipv6Header::kFlowLabelMask) >> 14) & 0x3fff);
}

uint32_t flow_label_for(Qpn local, Qpn remote) {
  uint64_t product = uint64_t{value_of(local)} * value_of(remote);
  product ^= product >> 20;
  product ^= product >> 40;
  return product & Ipv6Header::kFlowLabelMask;
}

RoceRoute::RoceRoute(const LinkRoute& link, const IpRoute& ip, uint16_t udp_source_port) {
  uint8_t* cursor = bytes_.data();
  put_ethernet(cursor, link, ip.ether_type());
  ip_offset_ = cursor - bytes_.data();
  put_ip(cursor, ip, kProtocolUdp, 0);
  udp_offset_ = cursor - bytes_.data();
  put(cursor, UdpHeader{Be16(udp_source_port), Be16(kRocePort), Be16(0), Be16(0)});
}

uint8_t* RoceRoute::stamp(uint8_t* frame, size_t body_bytes) const {
  std::memcpy(frame, bytes_.data(), kMaxBytes);
  const auto udp_bytes = static_cast<uint16_t>(sizeof(UdpHeader) + body_bytes);
  if (udp_offset_ - ip_offset_ == sizeof(Ipv6Header)) {
    reinterpret_cast<Ipv6Header*>(frame + ip_offset_)->payload_length.set(udp_bytes);
  } else {
    auto* ip = reinterpret_cast<Ipv4Header*>(frame + ip_offset_);
    ip->total_length.set(sizeof(Ipv4Header) + udp_bytes);
    // Only the length differs from the template, so its checksum is updated, not recomputed.
    const uint32_t sum = (ip->checksum.get() ^ 0xffffU) + udp_bytes;
    ip->checksum.set(~(sum + (sum >> 16)));
  }
  reinterpret_cast<UdpHeader*>(frame + udp_offset_)->length.set(udp_bytes);
  return frame + udp_offset_ + sizeof(UdpHeader);
}

uint8_t RoceRoute::priority(Trust trust) const {
  std::array<uint8_t, kMaxBytes> frame{};
  stamp(frame.data(), 0);
  return priority_of(parse(frame).outer, trust);
}

}  // namespace urnic::wire
