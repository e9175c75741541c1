// The JSON members that a fabric's listing and its report have in common.
#pragma once

#include "ctrl/json/request.h"
#include "fabric/fault.h"

namespace urnic::ctrl {

/// An array of their numbers.
Json priorities_in(wire::PrioritySet set);
/// Its buffer, PFC, ECN and trust.
Json switch_members(const fabric::SwitchSettings& settings);
Json fault_members(const fabric::Fault& fault);

}  // namespace urnic::ctrl
