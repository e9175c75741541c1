// The kernel interfaces of a run's devices. Some programs look for their device's address on one,
// and only a namespace of their own lets an ordinary user make it. No namespace has a route out.
// Every function here throws abi::Error.
#pragma once

#include <string_view>
#include <vector>

#include "config/settings.h"

namespace urnic::cli {

/// Throws unless one namespace can have an interface with the name of each device's `netdev`. The
/// error names the `option` that asks for the interfaces.
void check_interface_names(std::string_view option,
                           const std::vector<config::DeviceSettings>& devices);

/// Gives this process's new network namespace loopback, and an interface that matches each device.
void add_private_interfaces(const std::vector<config::DeviceSettings>& devices);

/// Gives this process's new network namespace the bridge that joins a cluster's hosts.
void add_bridge();
/// Moves this process from the bridge's namespace into a new one. That has loopback and an
/// interface for each device, which lead to the bridge's ports from number `first_port` on.
void enter_bridged_network(const std::vector<config::DeviceSettings>& devices, size_t first_port);

}  // namespace urnic::cli
