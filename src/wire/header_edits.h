// Changing an IP header in place. A `datagram` starts with one that the parser has accepted.
#pragma once

#include "wire/net_headers.h"

namespace urnic::wire {

void fill_ipv4_checksum(MutableBytes datagram);
/// Sets ECN's "congestion experienced", in IPv4 or IPv6.
void mark_datagram(MutableBytes datagram);

}  // namespace urnic::wire
