// A fabric's part in the command `stats`.
#pragma once

#include <span>

#include "ctrl/json/request.h"

namespace urnic::ctrl {

/// An item for the switch or the port that "device" names, with the sums of its `ports`.
Json count_fabric_part(const Request& request, std::span<const fabric::PortId> ports);

/// The member "fabric" that goes with devices: the port of the one named, or else every port.
Json count_fabric_of_devices(const Request& request);

}  // namespace urnic::ctrl
