#include "ctrl/rdmacm/sysctls.h"

#include <fstream>

namespace urnic::ctrl::sysctl {

PortRange local_port_range() {
  constexpr PortRange kDefault{32768, 60999};
  PortRange range{};
  std::ifstream file("/proc/sys/net/ipv4/ip_local_port_range");
  return file >> range.first >> range.last ? range : kDefault;
}

bool binds_ipv6_only() {
  int value = 0;
  std::ifstream("/proc/sys/net/ipv6/bindv6only") >> value;
  return value != 0;
}

}  // namespace urnic::ctrl::sysctl
