#include "wire/checksum.h"

#include "wire/net_headers.h"

namespace urnic::wire {

Checksum& Checksum::add_pseudo_header(const IpAddress& source, const IpAddress& destination,
                                      uint8_t protocol, size_t length) {
  // The ::ffff: prefix of an IPv4 address adds a ones' complement zero, so both families sum alike.
  sum_ += protocol + length;
  return add(source.bytes).add(destination.bytes);
}

uint16_t icmp_checksum(const IpAddress& source, const IpAddress& destination, Bytes message) {
  Checksum sum;
  if (!source.is_ipv4())
    sum.add_pseudo_header(source, destination, kProtocolIcmpv6, message.size());
  return sum.add(message).finish();
}

}  // namespace urnic::wire
