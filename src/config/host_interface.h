// Reads and configures the kernel's Ethernet interfaces.
#pragma once

#include <string>
#include <vector>

#include "config/settings.h"
#include "wire/address.h"

namespace urnic::config {

struct HostInterface {
  wire::MacAddress mac{};
  unsigned mtu = 0;
  std::vector<Address> addresses;           ///< all marked as shared with the kernel
  std::vector<Route> routes;                ///< of the main table, the lowest metric first
  std::vector<StaticNeighbour> neighbours;  ///< the permanent ones
};

/// Looks in this network namespace. Throws if `name` is missing or is not Ethernet.
HostInterface read_host_interface(const std::string& name);

// Both throw abi::Error.
void add_host_addresses(const std::string& name, const std::vector<Address>& addresses);
void add_host_neighbours(const std::string& name, const std::vector<StaticNeighbour>& neighbours);

bool has_address(const std::vector<Address>& addresses, const wire::IpAddress& ip);

/// The addresses of a device that shares this interface. Those that the kernel has too are marked.
std::vector<Address> addresses_beside(const HostInterface& host, const DeviceSettings& device);

}  // namespace urnic::config
