// The functions of the sanitizers' runtimes that the shim uses. The shim is not linked with any
// runtime, so each is null unless the program has one that exports it.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the runtimes' names.
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* start, size_t length);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* start, size_t length);
[[gnu::weak]] void* __asan_region_is_poisoned(void* start, size_t length);

[[gnu::weak]] void __tsan_acquire(void* object);
[[gnu::weak]] void __tsan_release(void* object);

[[gnu::weak]] void __sanitizer_syscall_pre_impl_close(long fd);
[[gnu::weak]] int __sanitizer_get_ownership(const volatile void* block);
[[gnu::weak]] size_t __sanitizer_get_allocated_size(const volatile void* block);
[[gnu::weak]] int __sanitizer_install_malloc_and_free_hooks(
    void (*allocated)(const volatile void* block, size_t size),
    void (*freed)(const volatile void* block));
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
