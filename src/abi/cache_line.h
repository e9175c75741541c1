// Queues live in lines that the program and the daemon take turns to hold in their caches.
#pragma once

namespace urnic::abi {

/// Starts to take a line from the other side's cache, so that a later store need not wait for it.
inline void claim_cache_line(const void* address) {
#ifdef __x86_64__
  // The built-in gives only a read prefetch, unless the build is for one kind of processor.
  __asm__("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace urnic::abi
