// The keys of a [[device]] that hold addresses.
#pragma once

#include "ctrl/config/value.h"
#include "dataplane/settings.h"

namespace urnic::ctrl {

wire::MacAddress read_mac(const Value& value);
std::vector<dataplane::Address> read_addresses(const Value& value);
/// An address that `device` has one of the same family to reach.
wire::IpAddress read_peer_address(const Value& value, const dataplane::DeviceSettings& device);
/// From `routes` and `gateways`.
std::vector<dataplane::Route> read_routes(const Value& table,
                                          const dataplane::DeviceSettings& device);
std::vector<dataplane::StaticNeighbour> read_neighbours(const Value& value,
                                                        const dataplane::DeviceSettings& device);

}  // namespace urnic::ctrl
