// MADV_WIPEONFORK for pages that are in a page file, since the kernel takes it only for anonymous
// ones. Pages are known by their place in the file, which is never used again, so the list needs
// no word of unmapping or remapping. Everything here needs the MemoryLock.
#pragma once

#include "provider/bare/bare_memory.h"
#include "provider/bare/memory_map.h"

namespace urnic::provider {

void wipe_on_fork(const Area& pages);
void keep_on_fork(Range addresses);
/// The areas that a child is to get zeros for.
BareVector<Area> areas_to_wipe();

}  // namespace urnic::provider
