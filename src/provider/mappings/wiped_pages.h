// MADV_WIPEONFORK for pages that are in a page file, since the kernel takes that advice only for
// anonymous pages. Pages are identified by their offset in the file, which is never used again, so
// unmapping and remapping do not affect the list. Everything here needs the MemoryLock.
#pragma once

#include "provider/bare/bare_memory.h"
#include "provider/bare/memory_map.h"

namespace urnic::provider {

void wipe_on_fork(const Area& pages);
void keep_on_fork(Range addresses);
/// The areas that a child is to get zeros for.
BareVector<Area> areas_to_wipe();

}  // namespace urnic::provider
