#include "dataplane/netstack/host_packets.h"

#include <netinet/icmp6.h>
#include <netinet/igmp.h>
#include <netinet/ip_icmp.h>

#include <algorithm>

#include "mad/message.h"
#include "wire/checksum.h"

namespace urnic::dataplane {
namespace {

bool is_group_query(const wire::Headers& headers) {
  const wire::Bytes body = headers.ip_payload;
  if (headers.ipv4 != nullptr) {
    return headers.protocol == IPPROTO_IGMP && body.size() >= sizeof(igmp) &&
           body[0] == IGMP_MEMBERSHIP_QUERY;
  }
  return headers.protocol == wire::kProtocolIcmpv6 && body.size() >= sizeof(mld_hdr) &&
         body[0] == MLD_LISTENER_QUERY;
}

bool is_sound_discovery(const wire::Headers& headers) {
  wire::Bytes rest = headers.ip_payload.subspan(sizeof(IcmpHeader));
  const auto* message = wire::take<Discovery>(rest);
  return message != nullptr && !message->target.is_ipv4() &&
         headers.ipv6->hop_limit == Discovery::kHopLimit;
}

HostPacket classify_icmp(const wire::Headers& headers, std::span<const wire::IpAddress> answered,
                         uint16_t ethernet_mtu) {
  const bool is_ipv6 = headers.ipv6 != nullptr;
  if (headers.ip_payload.size() < sizeof(IcmpHeader) || headers.source().is_ipv4() == is_ipv6 ||
      headers.destination().is_ipv4() == is_ipv6) {
    return HostPacket::kOther;
  }
  if (icmp_checksum(headers.source(), headers.destination(), headers.ip_payload) != 0) {
    return HostPacket::kBadChecksum;
  }
  const uint8_t type = headers.ip_payload[0];
  if (type == (is_ipv6 ? ICMP6_ECHO_REQUEST : ICMP_ECHO)) {
    const size_t ip_header_bytes = headers.ip_payload.data() - headers.ether_payload.data();
    const bool is_answered = std::ranges::count(answered, headers.destination()) != 0 &&
                             ip_header_bytes + headers.ip_payload.size() <= ethernet_mtu;
    return is_answered ? HostPacket::kEchoRequest : HostPacket::kOther;
  }
  const bool is_discovery = is_ipv6 && (type == ND_NEIGHBOR_SOLICIT || type == ND_NEIGHBOR_ADVERT);
  return is_discovery && is_sound_discovery(headers) ? HostPacket::kDiscovery : HostPacket::kOther;
}

}  // namespace

HostPacket classify_for_host(const wire::Headers& headers,
                             std::span<const wire::IpAddress> answered, uint16_t ethernet_mtu) {
  if (headers.ether_type == wire::kEtherTypeArp) {
    wire::Bytes body = headers.ether_payload;
    const auto* arp = wire::take<ArpPacket>(body);
    return arp != nullptr && arp->format == ArpPacket::Format{} ? HostPacket::kArp
                                                                : HostPacket::kOther;
  }
  if (!headers.is_ip() || headers.fragment) return HostPacket::kOther;
  const uint8_t icmp = headers.ipv6 != nullptr ? wire::kProtocolIcmpv6 : wire::kProtocolIcmp;
  const HostPacket kind = headers.protocol == icmp ? classify_icmp(headers, answered, ethernet_mtu)
                                                   : HostPacket::kOther;
  return kind == HostPacket::kOther && is_group_query(headers) ? HostPacket::kGroupQuery : kind;
}

std::optional<transport::Counter> mad_defect(const wire::RocePacket& packet) {
  using transport::Counter;
  if (packet.info->service != wire::Service::kUd) return Counter::kDropWrongService;
  if (!wire::pkeys_match(wire::kDefaultPkey, packet.bth->pkey.get())) return Counter::kDropBadPkey;
  if (packet.deth().qkey.get() != mad::kQp1Qkey) return Counter::kDropBadQkey;
  if (packet.payload.size() != mad::kMadBytes ||
      packet.source().is_ipv4() != packet.destination().is_ipv4()) {
    return Counter::kDropBadMad;
  }
  return std::nullopt;
}

}  // namespace urnic::dataplane
