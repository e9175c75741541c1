#include "dataplane/links/offloads.h"

#include <rte_mbuf.h>

#include "wire/checksum.h"
#include "wire/header_edits.h"

namespace urnic::dataplane {
namespace {

/// Requires a TCP or UDP header.
uint16_t transport_checksum(const wire::Headers& headers) {
  const wire::Bytes segment = headers.udp != nullptr
                                  ? headers.ip_payload.first(headers.udp->length.get())
                                  : headers.ip_payload;
  return wire::Checksum()
      .add_pseudo_header(headers.source(), headers.destination(), headers.protocol, segment.size())
      .add(segment)
      .finish();
}

/// A field of a view, to be written through the frame that the view is of.
template <typename Field>
Field& writable(wire::MutableBytes frame, const Field& field) {
  return *reinterpret_cast<Field*>(&frame[wire::bytes_of(field).data() - frame.data()]);
}

wire::MutableBytes datagram_in(wire::MutableBytes frame, const wire::Headers& headers) {
  return frame.subspan(headers.ether_payload.data() - frame.data());
}

wire::Be16& transport_checksum_field(wire::MutableBytes frame, const wire::Headers& headers) {
  return writable(frame, headers.udp != nullptr ? headers.udp->checksum : headers.tcp->checksum);
}

void fill_transport_checksum(wire::MutableBytes frame, const wire::Headers& headers) {
  wire::Be16& field = transport_checksum_field(frame, headers);
  field.set(0);
  const uint16_t sum = transport_checksum(headers);
  // In UDP, zero means that there is no checksum.
  field.set(sum == 0 && headers.udp != nullptr ? 0xffff : sum);
}

/// DPDK's convention is that the field starts out as the sum of the pseudo-header.
void leave_to_port(rte_mbuf* buffer, const wire::Headers& headers) {
  buffer->l2_len = headers.ether_payload.data() - bytes_in(buffer).data();
  buffer->l3_len = headers.ip_payload.data() - headers.ether_payload.data();
  buffer->ol_flags = (headers.ipv4 != nullptr ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6) |
                     (headers.udp != nullptr ? RTE_MBUF_F_TX_UDP_CKSUM : RTE_MBUF_F_TX_TCP_CKSUM);
  // Where the vhost driver works the sum out itself, it goes by this to keep zero out of UDP.
  buffer->packet_type = headers.udp != nullptr ? RTE_PTYPE_L4_UDP : RTE_PTYPE_L4_TCP;
  wire::Be16& field = transport_checksum_field(bytes_in(buffer), headers);
  field.set(~wire::Checksum()
                 .add_pseudo_header(headers.source(), headers.destination(), headers.protocol,
                                    headers.ip_payload.size())
                 .finish());
}

}  // namespace

bool checksums_are_right(const wire::Headers& headers) {
  if (headers.defect != wire::Defect::kNone) return false;
  if (headers.udp != nullptr && headers.udp->checksum.get() == 0) return true;
  return (headers.udp != nullptr || headers.tcp != nullptr) && transport_checksum(headers) == 0;
}

bool port_vouches_for(const rte_mbuf* frame) {
  return (frame->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK) == RTE_MBUF_F_RX_L4_CKSUM_GOOD &&
         (frame->ol_flags & RTE_MBUF_F_RX_IP_CKSUM_MASK) != RTE_MBUF_F_RX_IP_CKSUM_BAD;
}

bool fill_checksums(rte_mbuf* buffer, bool by_port) {
  const wire::MutableBytes frame = bytes_in(buffer);
  const wire::Headers headers = wire::parse(frame).outer;
  source_of(buffer).wants_checksums = false;
  if (headers.ipv4 != nullptr) wire::fill_ipv4_checksum(datagram_in(frame, headers));
  if (headers.udp == nullptr && headers.tcp == nullptr) return false;
  if (by_port) {
    leave_to_port(buffer, headers);
  } else {
    fill_transport_checksum(frame, headers);
  }
  return by_port;
}

void complete_peers_checksum(rte_mbuf* buffer) {
  if ((buffer->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK) != RTE_MBUF_F_RX_L4_CKSUM_NONE) return;
  const wire::MutableBytes frame = bytes_in(buffer);
  const wire::Headers headers = wire::parse(frame).outer;
  const bool has_checksum =
      headers.udp != nullptr ? headers.udp->checksum.get() != 0 : headers.tcp != nullptr;
  if (headers.defect != wire::Defect::kNone || !has_checksum) return;
  fill_transport_checksum(frame, headers);
  buffer->ol_flags =
      (buffer->ol_flags & ~RTE_MBUF_F_RX_L4_CKSUM_MASK) | RTE_MBUF_F_RX_L4_CKSUM_GOOD;
}

bool mark_congestion(wire::MutableBytes frame, const wire::Headers& headers) {
  if (!headers.is_ip() || (headers.traffic_class() & wire::kEcnMask) == 0) return false;
  wire::mark_datagram(datagram_in(frame, headers));
  return true;
}

}  // namespace urnic::dataplane
