// The sysctls that Linux's rdma_cm obeys. Each call reads the present value in the daemon's network
// namespace, and gives Linux's default if the file is absent, as IPv6's is when IPv6 is off.
#pragma once

#include <cstdint>

namespace urnic::ctrl::sysctl {

/// It includes both ends.
struct PortRange {
  uint16_t first;
  uint16_t last;
};

/// net.ipv4.ip_local_port_range
PortRange local_port_range();
/// net.ipv6.bindv6only
bool binds_ipv6_only();

}  // namespace urnic::ctrl::sysctl
