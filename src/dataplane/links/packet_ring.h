// The size of the rings that DPDK's af_packet driver shares with the kernel. The driver locks them
// in memory, and drops or cuts any frame that is longer than a slot.
#pragma once

#include <string>

#include "config/settings.h"

namespace urnic::dataplane {

/// True for a kernel interface, and for an af_packet port whose arguments give no ring size.
bool needs_packet_ring(const config::DeviceSettings& device);

/// The driver's arguments for slots of `frame_bytes`, which is a multiple of 512. `ports_left`
/// ports, this one included, share the memory that the process may still lock. Throws abi::Error.
std::string packet_ring_arguments(const config::DeviceSettings& device, unsigned frame_bytes,
                                  unsigned ports_left);

/// Whether `ulimit -l` has room for that many queues, with rings of the full size each way.
bool can_lock_whole_packet_rings(unsigned frame_bytes, unsigned queues);

}  // namespace urnic::dataplane
