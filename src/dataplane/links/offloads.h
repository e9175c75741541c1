// What a NIC changes or checks in passing: ECN marks, and for raw packet QPs and VXLAN the
// checksums of the outer IP header and of the TCP or UDP header that follows it.
#pragma once

#include "dataplane/dpdk/mempool.h"
#include "wire/packet.h"

namespace urnic::dataplane {

/// False also for a frame that is not TCP or UDP, as there is nothing to vouch for.
bool checksums_are_right(const wire::Headers& headers);

/// Whether the port that received the frame has found the same.
bool port_vouches_for(const rte_mbuf* frame);

/// Works out the checksums of a frame that is to be sent, or else sets it up for a port that does.
/// True if it has left a checksum to the port.
bool fill_checksums(rte_mbuf* buffer, bool by_port);

/// The peer of a virtual port may leave a TCP or UDP checksum to the receiver. This works it out,
/// if the port has marked the frame so.
void complete_peers_checksum(rte_mbuf* buffer);

/// Sets ECN's "congestion experienced" in the frame that `headers` are of. False if its sender
/// does not use ECN.
bool mark_congestion(wire::MutableBytes frame, const wire::Headers& headers);

}  // namespace urnic::dataplane
