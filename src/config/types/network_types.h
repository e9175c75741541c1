// The types of the keys that hold addresses. Those that take the `device` check an address against
// the device's own.
#pragma once

#include "config/settings.h"
#include "config/types/key.h"

namespace urnic::config {

/// The variable is zero while the key is not set.
Type mac_address(wire::MacAddress& variable);
/// Also gives the addresses to the device.
Type own_addresses(std::optional<std::vector<Address>>& variable, DeviceSettings& device);
Type peer_address(std::optional<wire::IpAddress>& variable, const DeviceSettings& device);
Type gateway_list(std::vector<wire::IpAddress>& variable, const DeviceSettings& device);
Type route_list(std::vector<Route>& variable, const DeviceSettings& device);
Type neighbour_list(DeviceSettings& device);

/// Reads a peer's address. `device` must have an address of the same family.
wire::IpAddress read_peer_address(const Value& value, const DeviceSettings& device);
std::string show_ip(const wire::IpAddress& ip);

}  // namespace urnic::config
