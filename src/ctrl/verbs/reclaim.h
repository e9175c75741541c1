// Frees what a command has taken out of the tables that lcores read.
#pragma once

#include "ctrl/verbs/context_group.h"

namespace urnic::ctrl {

/// Waits until no lcore can be using any of `retired`, and frees it. `group` is the one whose keys
/// they were, or null if that has no queues left. It is called without the control lock.
void reclaim(transport::Retired retired, ContextGroup* group, dataplane::ControlThread& control,
             dataplane::Lcores& lcores);

}  // namespace urnic::ctrl
