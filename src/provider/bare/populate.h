// Checks that a region's memory exists, as pinning it does for a hardware NIC.
#pragma once

#include <cstdint>

namespace urnic::provider {

/// Faults the range in. Throws EFAULT unless all of it is mapped, readable and, if asked, writable.
void populate(uint64_t address, uint64_t length, bool writable);

/// The same, but anonymous pages are left untouched, since they cannot fail to appear.
void check_pages(uint64_t address, uint64_t length, bool writable);

}  // namespace urnic::provider
