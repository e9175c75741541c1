// The numbers by which programs know a device: in verbs, netlink, sysfs and /dev alike. Each comes
// from the device's position among those of its socket, and keeps clear of the kernel's own.
#pragma once

#include <cstdint>

namespace urnic::abi {

/// How many devices one socket can have.
inline constexpr uint32_t kMaxSocketDevices = 64;

/// The index in netlink, rdma_cm and ibv_get_device_index. The kernel counts up from zero.
constexpr uint32_t device_index(uint32_t position) { return 1'000'000 + position; }

/// The N of uverbsN. The kernel's are below 8,192.
constexpr uint32_t uverbs_number(uint32_t position) { return 8192 + position; }

/// The N of umadN. libibumad looks at 0 to 63 only, so these count down while the kernel's count
/// up. The function is its own inverse.
constexpr uint32_t umad_number(uint32_t position) { return kMaxSocketDevices - 1 - position; }

/// The number of a character device.
struct NodeNumber {
  uint32_t major_number;
  uint32_t minor_number;
};

/// The kernel's major number for RDMA, under which it gives out minor numbers below 256.
inline constexpr uint32_t kNodeMajor = 231;

inline constexpr NodeNumber kCmNode{kNodeMajor, 1023};
constexpr NodeNumber umad_node(uint32_t position) { return {kNodeMajor, 1024 + position}; }
constexpr NodeNumber uverbs_node(uint32_t position) { return {kNodeMajor, 2048 + position}; }

}  // namespace urnic::abi
