// One [[device]] table: the types of the keys that depend on others, and the checks across keys and
// across devices.
#pragma once

#include "config/keys/keys.h"

namespace urnic::config {

/// The name of a device that is given none.
std::string default_device_name(size_t position);

/// Adds the device to the draft's configuration.
void read_device(const Keys& keys, const Value& table, Draft& draft);

// Each link gives the device its own MAC and MTU, or limits them.
Type kernel_link(Draft& draft);
Type dpdk_link(DeviceSettings& device);
Type overlay_link(Draft& draft);

Type underlay_name(Draft& draft);
Type remote_endpoints(Draft& draft);
Type ethernet_mtu(Draft& draft);
Type line_rate(transport::CongestionSettings& congestion);
Type minimum_rate(transport::CongestionSettings& congestion);
Type rule_file(Draft& draft);
Type rule_list(Draft& draft);

}  // namespace urnic::config
