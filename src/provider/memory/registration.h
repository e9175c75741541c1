// Pins a new region's pages, choosing for each how the daemon is to reach it.
#pragma once

#include "provider/memory/memory_lock.h"

namespace urnic::provider {

/// Gives the region its spans, and registers it with their extents. Its pages must be mapped. After
/// a failure the spans are still pinned.
Outcome pin_and_register(const MemoryLock& lock, PinnedRegion& region,
                         const abi::RegisterRegion& command, bool shares, abi::Created& created,
                         std::span<char> reason);

}  // namespace urnic::provider
