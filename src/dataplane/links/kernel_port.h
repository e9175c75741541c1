// A port on an interface that the kernel goes on using, through DPDK's af_packet driver. It has a
// socket for each lcore, over which the kernel spreads the flows.
#pragma once

#include <memory>

#include "abi/fd.h"
#include "config/settings.h"
#include "dataplane/links/link.h"

namespace urnic::dataplane {

/// Needs CAP_NET_RAW and CAP_NET_ADMIN. `packet_rings_left` is for packet_ring_arguments(). Throws
/// abi::Error.
std::unique_ptr<Link> open_kernel_port(const config::DeviceSettings& settings, const Mempool& pool,
                                       LinkUsers users, unsigned packet_rings_left);

/// Holds a UDP port open on the interface and discards what arrives, so that the kernel does not
/// answer our traffic with "port unreachable". Empty, with errno set, if that fails.
abi::Fd hold_udp_port(const std::string& interface, int family, uint16_t port);

}  // namespace urnic::dataplane
