// Follows what the program frees and unmaps. All of this can run inside the allocator.

#include <dlfcn.h>

#include "provider/check/hooks/hooks.h"
#include "provider/mappings/page_observer.h"
#include "provider/memory/watched.h"
#include "provider/tools/heap_hooks.h"
#include "provider/tools/marks.h"

namespace urnic::provider::check {
namespace {

/// Null if the call is the checker's own, or interrupts it.
Checker* idle_checker() { return CheckerMutex::is_held_here() ? nullptr : Checker::find(); }

bool is_in_use(Checker& checker, Range bytes) {
  const std::scoped_lock lock(checker.mutex);
  return checker.regions.pins(bytes) || checker.buffers.has_buffer_in(bytes);
}

/// The checker, if the bytes are pinned or are a request's. Most calls take no lock.
Checker* checker_of_block(Range bytes) {
  Checker* checker = idle_checker();
  if (checker == nullptr) return nullptr;
  const bool is_near =
      watched_addresses.may_overlap(bytes) || checker->regions.has_on_demand_region();
  return is_near && is_in_use(*checker, bytes) ? checker : nullptr;
}

void lose_bytes(Checker& checker, const LostBytes& lost) {
  checker.buffers.lose(lost);
  checker.regions.lose(lost.bytes, lost.cause, lost.stack);
}

class UnmappingObserver final : public PageObserver {
  void will_change(Range pages) override {
    Checker* checker = idle_checker();
    if (checker == nullptr || !is_in_use(*checker, pages)) return;
    // It cannot wait for lost(): dlclose() leaves a library on its list until it has been unmapped.
    stack_ = checker->stacks.capture();
    const std::scoped_lock lock(checker->mutex);
    checker->buffers.stop_watching(pages);
    checker->regions.note_change(pages);
  }

  void lost(Range pages) override {
    Checker* checker = idle_checker();
    if (checker == nullptr) return;
    const std::scoped_lock lock(checker->mutex);
    lose_bytes(*checker, {pages, LostBytes::Cause::kUnmapped, stack_});
  }

  const Stack* stack_ = nullptr;  ///< of the call that holds the MemoryLock
};
constinit UnmappingObserver unmapping_observer;

Range bytes_of_block(void* block, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(block);
  return {start, start + size};
}

bool may_be_registered(void* block, size_t size) {
  return checker_of_block(bytes_of_block(block, size)) != nullptr;
}

void free_registered(void* block, size_t size, void (*free_now)(void*)) {
  Checker* checker = idle_checker();
  if (checker == nullptr) return free_now(block);
  const Range bytes = bytes_of_block(block, size);
  const Stack* stack = checker->stacks.capture();
  {
    const std::scoped_lock lock(checker->mutex);
    lose_bytes(*checker, {bytes, LostBytes::Cause::kFreed, stack});
    checker->quarantine.add({bytes, free_now});
    // The block may only have been the buffer of an on-demand region.
    checker->quarantine.release_unpinned(bytes);
  }
  checker->free_released_blocks();
}

constexpr HeapWatcher kHeapWatcher{may_be_registered, free_registered};

// A sanitizer has a quarantine of its own, and says when a block leaves it.

void note_sanitizer_allocation(Range block) {
  if (Checker* checker = checker_of_block(block)) {
    const std::scoped_lock lock(checker->mutex);
    checker->regions.forget_free(block);
  }
}

void note_sanitizer_free(Range block) {
  Checker* checker = checker_of_block(block);
  if (checker == nullptr) return;
  const Stack* stack = checker->stacks.capture();
  const std::scoped_lock lock(checker->mutex);
  lose_bytes(*checker, {block, LostBytes::Cause::kFreed, stack});
}

}  // namespace

void observe_pages() { page_observer = &unmapping_observer; }

void observe_heap() {
  static constinit std::atomic_flag is_observed;
  if (is_observed.test_and_set() || tools::is_under_valgrind() ||
      tools::watch_sanitizer_heap(note_sanitizer_allocation, note_sanitizer_free)) {
    return;
  }
  if (void* slot = ::dlsym(RTLD_DEFAULT, kHeapWatcherSlot)) {
    *static_cast<HeapWatcherSlot*>(slot) = &kHeapWatcher;
  } else {
    ::dlerror();
  }
}

}  // namespace urnic::provider::check
