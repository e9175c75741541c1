// Offloads between devices in one daemon. A RoCE frame that stays in the daemon cannot be damaged,
// so it travels *unfinished*: it has its headers and its full length, but no ICRC. Its payload may
// also be *lent*, which means that it is still in the sender's memory, and the frame has only room
// for it. Those places in the buffer hold old bytes, so these rules apply:
//
//   - A frame is finished before anything reads more than its headers, changes it, or shares its
//     buffer. The one exception is the transport of the QP that it names.
//   - A lent payload is valid only until the lcore ends its pass, suspends a burst, fails a
//     request, or revokes a window's key. Before each of those, every frame that still waits has
//     its payload copied in.
#pragma once

#include <span>

#include "dataplane/dpdk/mempool.h"

namespace urnic::dataplane {

// These do nothing to a frame that lacks nothing, so such a frame may be shared.

/// Gives the frame the very bytes that it would have had without offloads.
void finish_frame(rte_mbuf* frame);
/// The frame goes on without its ICRC.
void copy_lent_payload(rte_mbuf* frame);
void copy_lent_payloads(std::span<rte_mbuf* const> frames);
/// Copies the frame out of its buffer. The copy has its payload, and may still lack its ICRC.
void copy_with_lent_payload(rte_mbuf* frame, uint8_t* destination);

}  // namespace urnic::dataplane
