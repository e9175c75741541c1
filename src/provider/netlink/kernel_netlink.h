// Netlink messages, and the shim's own requests to the kernel's RDMA subsystem.
#pragma once

#include <linux/netlink.h>

#include <cstdint>
#include <span>
#include <vector>

namespace urnic::provider {

/// One message, from its header on.
using NetlinkMessage = std::vector<uint8_t>;

inline nlmsghdr& header_of(NetlinkMessage& message) {
  return *reinterpret_cast<nlmsghdr*>(message.data());
}

/// As the kernel does, it stops at the first message that is cut short.
std::vector<NetlinkMessage> split_messages(std::span<const uint8_t> bytes);

/// Sends a message on a real netlink socket. Throws abi::Error.
void send_to_kernel(int fd, std::span<const uint8_t> message);

/// The entries of the kernel's answer to a dump request, without its end. Empty if it has no RDMA,
/// and on a host of a cluster, which has none of the machine's devices.
std::vector<NetlinkMessage> dump_from_kernel(std::span<const uint8_t> request);

bool kernel_has_rdma_devices();

}  // namespace urnic::provider
