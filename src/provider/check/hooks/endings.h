// What is checked as an object, a context or the process ends.
#pragma once

#include <infiniband/verbs.h>

namespace urnic::provider::check {

// Each waits a while for the events' acknowledgements, and reports those that do not come.

/// Returns whether all came.
bool close_events_of_object(const uint32_t& acknowledged);
void close_events_of_context(const ibv_context& context);

}  // namespace urnic::provider::check
