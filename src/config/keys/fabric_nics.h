// The daemon's key `fabric`, and what it means for the devices.
#pragma once

#include "config/keys/keys.h"

namespace urnic::config {

Type fabric_path(Config& config);

/// If the device is one of the fabric's NICs, this makes its link's rate its line rate.
void take_link_rate(DeviceSettings& device, const std::string& nic_name,
                    const fabric::Topology& topology);

/// Checks the configuration, which has a fabric, against it. `root` is the whole file.
void check_fabric(const Settings& settings, const Value& root);

}  // namespace urnic::config
