// The calls that change mappings or fork.
#pragma once

namespace urnic::provider {

/// Has the C library's own calls lead to the shim, if they do not yet. False if they cannot, and
/// then no region would be safe from `free`.
bool watch_libc_memory_calls();

}  // namespace urnic::provider
