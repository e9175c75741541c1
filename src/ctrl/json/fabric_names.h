// Finds the parts of a fabric by the names that requests give them. Errors are ENODEV, and name the
// nearest part that there is.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ctrl/json/request.h"

namespace urnic::ctrl {

/// Takes NODE:PEER, or a NIC's name for its own port.
fabric::PortId port_named(const fabric::Layout& layout, std::string_view name);
fabric::NodeId switch_named(const fabric::Layout& layout, std::string_view name);

/// For a request whose "device" may also be a switch or a port: that switch's ports, or that port.
/// Nothing if it is missing or is a device.
std::optional<std::vector<fabric::PortId>> ports_in_place_of_device(const Request& request);

}  // namespace urnic::ctrl
