// What the shim and liburnic-heap.so share. That library is preloaded only under --check, so that
// no other program pays for a hook on free().
#pragma once

#include <atomic>
#include <cstddef>

namespace urnic::provider {

/// Each function is given a block of the allocator, with its usable size.
struct HeapWatcher {
  /// Whether the block may have registered bytes. realloc() then moves it, and frees it as below.
  bool (*may_be_registered)(void* block, size_t size);
  /// Takes the place of free() for such a block, and calls `free_now` on it at once or later.
  void (*free)(void* block, size_t size, void (*free_now)(void*));
};

/// liburnic-heap.so exports a variable of this type and name. It starts as null.
using HeapWatcherSlot = std::atomic<const HeapWatcher*>;
inline constexpr const char* kHeapWatcherSlot = "urnic_heap_watcher";

}  // namespace urnic::provider
