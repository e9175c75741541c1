// `urnic run --netns`. Some programs look for their device's address on a kernel interface, and
// only a namespace of their own lets an ordinary user make one.
#pragma once

#include <vector>

#include "cli/launch/process/process.h"
#include "config/settings.h"

namespace urnic::cli {

/// Throws abi::Error unless an interface can be made with the name of each device's `netdev`.
void check_interface_names(const std::vector<config::DeviceSettings>& devices);

/// Moves this process, which must have one thread, into a new network namespace, where it is root.
/// The namespace gets loopback and an interface that matches each device, and has no route out.
void enter_private_network(const std::vector<config::DeviceSettings>& devices,
                           const SignalQueue& signals);

}  // namespace urnic::cli
