// Puts the two ends of a connection on one lcore, if both are in this daemon. Moving a packet's
// bytes from one core's cache to another's costs about as much as all the other work on it.
//
// Only the first connection of two sets of queues pairs them. So a program that connects to many
// others, as in MPI, does not draw them all to one lcore.
#pragma once

#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

/// For a queue pair that has been given its peer, under the control lock. `adapters` are the
/// devices that its program can see. It moves nothing that cannot be moved at once.
void pair_with_peer(const Adapters& adapters, Context& context, abi::Handle qp,
                    const wire::IpAddress& peer_address, wire::Qpn peer_number);

}  // namespace urnic::ctrl
