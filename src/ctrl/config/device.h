// One [[device]] table of the configuration.
#pragma once

#include "ctrl/config/config.h"
#include "ctrl/config/value.h"

namespace urnic::ctrl {

/// Checks it against the `earlier` devices too.
dataplane::DeviceSettings read_device(const Value& table,
                                      std::span<const dataplane::DeviceSettings> earlier,
                                      const InterfaceLookup& lookup);

/// Gives the device the interface's MAC and MTU, and its addresses if it follows those.
void take_from_interface(dataplane::DeviceSettings& device, const HostInterface& host);

}  // namespace urnic::ctrl
