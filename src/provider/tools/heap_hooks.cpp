// liburnic-heap.so: stands before the program's allocator, and shows the checker each block that is
// about to be freed.
//
// The allocator's functions are found without dlsym, which itself calls free(), and which a
// sanitizer is in the middle of when the first block is freed.

#include "provider/tools/heap_hooks.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "provider/linking/dynamic_linker.h"

#define URNIC_HEAP_EXPORT extern "C" [[gnu::visibility("default")]]

extern "C" {
[[gnu::visibility("default")]] constinit urnic::provider::HeapWatcherSlot urnic_heap_watcher;
}

namespace urnic::provider {
namespace {

void* next_malloc(size_t size) {
  static void* cache = nullptr;
  return reinterpret_cast<void* (*)(size_t)>(next_definition(&cache, "malloc"))(size);
}

void* next_realloc(void* block, size_t size) {
  static void* cache = nullptr;
  return reinterpret_cast<void* (*)(void*, size_t)>(next_definition(&cache, "realloc"))(block,
                                                                                        size);
}

void next_free(void* block) {
  static void* cache = nullptr;
  reinterpret_cast<void (*)(void*)>(next_definition(&cache, "free"))(block);
}

size_t next_usable_size(void* block) {
  static void* cache = nullptr;
  return reinterpret_cast<size_t (*)(void*)>(next_definition(&cache, "malloc_usable_size"))(block);
}

/// A block that may have registered bytes.
struct WatchedBlock {
  void free() const {
    const int kept_errno = errno;
    watcher->free(start, size, next_free);
    errno = kept_errno;
  }

  const HeapWatcher* watcher = nullptr;  ///< null for any other block
  void* start = nullptr;
  size_t size = 0;
};

WatchedBlock as_watched(void* block) {
  const HeapWatcher* watcher = urnic_heap_watcher.load(std::memory_order_acquire);
  if (watcher == nullptr || block == nullptr) return {};
  const int kept_errno = errno;
  const size_t size = next_usable_size(block);
  const bool is_watched = watcher->may_be_registered(block, size);
  errno = kept_errno;
  return {is_watched ? watcher : nullptr, block, size};
}

void free_block(void* block) {
  const WatchedBlock watched = as_watched(block);
  if (watched.watcher != nullptr) {
    watched.free();
  } else {
    next_free(block);
  }
}

void* resize_block(void* block, size_t size) {
  const WatchedBlock watched = as_watched(block);
  if (watched.watcher == nullptr) return next_realloc(block, size);
  void* moved = nullptr;
  if (size != 0) {
    moved = next_malloc(size);
    if (moved == nullptr) return nullptr;
    std::memcpy(moved, block, std::min(size, watched.size));
  }
  watched.free();
  return moved;
}

}  // namespace

URNIC_HEAP_EXPORT void hook_free(void* block) __asm__("free");
void hook_free(void* block) { free_block(block); }

URNIC_HEAP_EXPORT void hook_free_sized(void* block, size_t) __asm__("free_sized");
void hook_free_sized(void* block, size_t) { free_block(block); }

URNIC_HEAP_EXPORT void hook_free_aligned(void* block, size_t, size_t) __asm__("free_aligned_sized");
void hook_free_aligned(void* block, size_t, size_t) { free_block(block); }

URNIC_HEAP_EXPORT void* hook_realloc(void* block, size_t size) __asm__("realloc");
void* hook_realloc(void* block, size_t size) { return resize_block(block, size); }

URNIC_HEAP_EXPORT void* hook_reallocarray(void* block, size_t count,
                                          size_t size) __asm__("reallocarray");
void* hook_reallocarray(void* block, size_t count, size_t size) {
  size_t total = 0;
  if (!__builtin_mul_overflow(count, size, &total)) return resize_block(block, total);
  errno = ENOMEM;
  return nullptr;
}

}  // namespace urnic::provider
