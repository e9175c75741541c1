// Damage that gets past a frame's lengths and checksums.
#include "fuzzer.h"
#include "wire/checksum.h"
#include "wire/icrc.h"
#include "wire/packet.h"

namespace urnic::fuzz {
namespace {

template <typename Header>
Header* header_at(Data& frame, size_t offset) {
  return offset + sizeof(Header) <= frame.size() ? reinterpret_cast<Header*>(&frame[offset])
                                                 : nullptr;
}

void mend_ip(Data& frame, size_t offset) {
  const size_t length = frame.size() - offset;
  auto* ipv4 = header_at<wire::Ipv4Header>(frame, offset);
  if (ipv4 != nullptr && ipv4->version() == 4) {
    ipv4->total_length.set(length);
    ipv4->checksum.set(0);
    ipv4->checksum.set(
        wire::Checksum().add({&frame[offset], std::min(ipv4->header_bytes(), length)}).finish());
  } else if (auto* ipv6 = header_at<wire::Ipv6Header>(frame, offset)) {
    ipv6->payload_length.set(length - sizeof(*ipv6));
  }
}

}  // namespace

void mend(Data& frame) {
  const auto offset_of = [&](wire::Bytes part) { return frame.size() - part.size(); };
  mend_ip(frame, offset_of(wire::parse(frame).outer.ether_payload));
  const wire::Headers headers = wire::parse(frame).outer;
  if (!headers.is_ip()) return;
  const size_t offset = offset_of(headers.ip_payload);
  if (headers.protocol == wire::kProtocolUdp) {
    if (auto* udp = header_at<wire::UdpHeader>(frame, offset))
      udp->length.set(headers.ip_payload.size());
    const wire::RocePacket roce = wire::parse(frame).outer.roce;
    if (roce.bth != nullptr) wire::write_icrc(std::span(frame).last(roce.datagram.size()));
  } else if (auto* checksum = header_at<wire::Be16>(frame, offset + 2)) {
    if (headers.protocol != wire::kProtocolIcmp && headers.protocol != wire::kProtocolIcmpv6)
      return;
    checksum->set(0);
    checksum->set(wire::icmp_checksum(headers.source(), headers.destination(), headers.ip_payload));
  }
}

void mangle(Input& input, Data& frame) {
  constexpr size_t kHeaderBytes = 160;
  const unsigned way = input.below(8);
  if (way == 1) frame.resize(input.below(2000));
  if (way == 2) frame.resize(std::max<ptrdiff_t>(std::ssize(frame) + input.take<int8_t>(), 0));
  frame.shrink_to_fit();
  input.damage(std::span(frame).first(std::min(frame.size(), way == 3 ? SIZE_MAX : kHeaderBytes)));
  if (input.below(8) != 1) mend(frame);
}

}  // namespace urnic::fuzz
