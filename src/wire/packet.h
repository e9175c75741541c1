// The parser. A frame is walked once into a view whose every pointer and span lies inside the
// frame, so later stages do no bounds checks of their own. A damaged frame keeps the layers that
// can be read, since a raw queue pair may want it, but is never taken for RoCE.
#pragma once

#include <cstdint>

#include "wire/net_headers.h"
#include "wire/opcode.h"

namespace urnic::wire {

enum class Defect : uint8_t {
  kNone,
  kTruncated,        ///< a header or a stated length runs past the end of the frame
  kBadIpHeader,      ///< wrong version, impossible length or wrong IPv4 checksum
  kBadUdpLength,     ///< shorter than its header or longer than the datagram
  kRoceWithOptions,  ///< RoCE behind IPv4 options or IPv6 extension headers
  kBadRoceVersion,   ///< the BTH version is not 0
  kUnknownOpcode,    ///< not in the opcode table
  kBadRoceLength,    ///< too short for its headers, pad and ICRC, or not a multiple of four
};

/// A RoCEv2 packet whose headers are all present. Its ICRC has not been checked.
struct RocePacket {
  Bytes datagram;  ///< from the IP header through the ICRC
  const Bth* bth = nullptr;
  const OpcodeInfo* info = nullptr;
  /// Without the pad. The parser finds it in the datagram, but a packet that has not left the
  /// process may have it elsewhere, and then the datagram has only room for it.
  Bytes payload;

  [[nodiscard]] const uint8_t* payload_room() const {
    return reinterpret_cast<const uint8_t*>(bth) + info->header_bytes;
  }
  [[nodiscard]] bool is_ipv6() const { return datagram[0] >> 4 == 6; }
  [[nodiscard]] const Ipv4Header& ipv4() const { return at<Ipv4Header>(datagram.data()); }
  [[nodiscard]] const Ipv6Header& ipv6() const { return at<Ipv6Header>(datagram.data()); }
  [[nodiscard]] Bytes ip_header() const { return is_ipv6() ? bytes_of(ipv6()) : bytes_of(ipv4()); }
  [[nodiscard]] IpAddress source() const {
    return is_ipv6() ? ipv6().source : IpAddress::from_ipv4(ipv4().source);
  }
  [[nodiscard]] IpAddress destination() const {
    return is_ipv6() ? ipv6().destination : IpAddress::from_ipv4(ipv4().destination);
  }
  [[nodiscard]] uint8_t traffic_class() const {
    return is_ipv6() ? ipv6().traffic_class() : ipv4().tos;
  }
  [[nodiscard]] bool met_congestion() const {
    return (traffic_class() & kEcnMask) == kEcnCongested;
  }
  [[nodiscard]] Psn psn() const { return Psn(bth->psn.get()); }
  [[nodiscard]] Qpn destination_qp() const { return Qpn{bth->destination_qp.get()}; }

  // Each of these requires that `info` lists the header.
  [[nodiscard]] const Deth& deth() const { return extension<Deth>(info->deth); }
  [[nodiscard]] const XrcEth& xrceth() const { return extension<XrcEth>(info->xrceth); }
  [[nodiscard]] const Feth& feth() const { return extension<Feth>(info->feth); }
  [[nodiscard]] const Reth& reth() const { return extension<Reth>(info->reth); }
  [[nodiscard]] const AtomicEth& atomic_eth() const {
    return extension<AtomicEth>(info->atomic_eth);
  }
  [[nodiscard]] const Aeth& aeth() const { return extension<Aeth>(info->aeth); }
  [[nodiscard]] const AtomicAckEth& atomic_ack_eth() const {
    return extension<AtomicAckEth>(info->atomic_ack_eth);
  }
  [[nodiscard]] const ImmDt& immediate() const { return extension<ImmDt>(info->immediate); }
  [[nodiscard]] const Ieth& ieth() const { return extension<Ieth>(info->ieth); }

 private:
  template <typename Header>
  static const Header& at(const uint8_t* start) {
    return *reinterpret_cast<const Header*>(start);
  }
  template <typename Header>
  [[nodiscard]] const Header& extension(uint8_t offset) const {
    return at<Header>(reinterpret_cast<const uint8_t*>(bth) + offset);
  }
};

/// One stack of headers, outside or inside a tunnel. A header that is absent or unreadable is null.
struct Headers {
  const EthernetHeader* ethernet = nullptr;
  const VlanTag* vlan = nullptr;  ///< the outermost tag
  const Ipv4Header* ipv4 = nullptr;
  const Ipv6Header* ipv6 = nullptr;
  const UdpHeader* udp = nullptr;  ///< null in every fragment
  const TcpHeader* tcp = nullptr;  ///< null in every fragment
  Bytes ether_payload;             ///< what follows the VLAN tags
  Bytes ip_payload;                ///< what follows IPv4 options or IPv6 extension headers
  RocePacket roce;
  uint16_t ether_type = 0;  ///< the one after the VLAN tags, of which at most two are skipped
  uint8_t vlan_count = 0;
  uint8_t protocol = 0;  ///< the one after the IPv6 extension headers
  bool fragment = false;
  Defect defect = Defect::kNone;

  [[nodiscard]] bool is_ip() const { return ipv4 != nullptr || ipv6 != nullptr; }
  [[nodiscard]] bool is_roce() const { return roce.bth != nullptr; }
  // These three require `is_ip()`.
  [[nodiscard]] uint8_t traffic_class() const {
    return ipv6 != nullptr ? ipv6->traffic_class() : ipv4->tos;
  }
  [[nodiscard]] IpAddress source() const {
    return ipv6 != nullptr ? ipv6->source : IpAddress::from_ipv4(ipv4->source);
  }
  [[nodiscard]] IpAddress destination() const {
    return ipv6 != nullptr ? ipv6->destination : IpAddress::from_ipv4(ipv4->destination);
  }
};

/// A parsed frame. One level of tunnel is opened; a tunnel inside it is just UDP or GRE.
struct Packet {
  Bytes frame;
  Headers outer;
  const VxlanHeader* vxlan = nullptr;  ///< UDP port 4789 with the VNI flag set
  const GreHeader* gre = nullptr;
  const Be32* gre_key = nullptr;
  Bytes tunnel_payload;  ///< what `inner` was parsed from
  Headers inner;
};

/// The view points into `frame`, which has no frame check sequence.
Packet parse(Bytes frame);

}  // namespace urnic::wire
