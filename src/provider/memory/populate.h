// What pinning does for hardware: prove that memory is there, and fault it in.
#pragma once

#include <cstdint>

namespace urnic::provider {

/// Throws EFAULT unless the whole range is mapped, readable and, if asked, writable.
void populate(uint64_t address, uint64_t length, bool writable);

}  // namespace urnic::provider
