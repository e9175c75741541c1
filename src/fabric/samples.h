// Adding to the series of a history, and making them shorter.
#pragma once

#include "fabric/status.h"

namespace urnic::fabric {

// These add to the last sample if it is of the same step, and return by how many the series has
// grown.
size_t append(std::vector<PortSample>& series, const PortSample& sample);
size_t append(std::vector<FlowSample>& series, const FlowSample& sample);

/// Joins each even step with the one after it. Returns how many samples are left.
size_t double_step(History& history);

}  // namespace urnic::fabric
