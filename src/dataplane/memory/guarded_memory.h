// Copies to and from the daemon's own mappings of files that can shrink or run out of room. An
// access to a page that the file cannot supply raises SIGBUS, which here only ends the copy.
#pragma once

#include "transport/memory/address_space.h"

namespace urnic::dataplane {

/// Its addresses are the daemon's own. The first call installs a handler for SIGBUS, which hands
/// any other SIGBUS to the action that was there before. The copying thread must not block it.
transport::AddressSpace& guarded_memory();

}  // namespace urnic::dataplane
