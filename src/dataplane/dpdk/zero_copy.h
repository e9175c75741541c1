// memif's zero-copy mode, in which a client's peer reads and writes the client's packet buffers in
// place. For that the driver hands the peer the file behind all of DPDK's memory, so the mode is
// used only where a device's arguments ask for it.
#pragma once

#include "config/settings.h"

namespace urnic::dataplane {

bool asks_for_zero_copy(const config::DeviceSettings& device);

/// The packet buffers that such a device's rings hold when they are full.
unsigned buffers_in_zero_copy_rings(const config::DeviceSettings& device);

/// Whether any device asks for it. Throws abi::Error if it cannot work with these settings.
bool uses_zero_copy(const config::Settings& settings);

}  // namespace urnic::dataplane
