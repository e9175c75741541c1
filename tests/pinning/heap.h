// The actions of malloc, realloc and free, with any allocator.
//
// Whether a freed page goes back to the kernel is the allocator's choice, so the model looks. A
// page that is now unmapped or zero has gone back, and belongs to its keys alone. Any other is
// recycled.
#pragma once

#include <dlfcn.h>
#include <malloc.h>

#include "pinning/model.h"

namespace urnic::pinning {

class Heap {
 public:
  explicit Heap(AddressSpace& space) : space_(space), random_(space.random) {
    // Left alone, glibc raises both thresholds until it gives nothing back.
    ::mallopt(M_MMAP_THRESHOLD, kMmapThreshold);
    ::mallopt(M_TRIM_THRESHOLD, 4 * kPageBytes);
    ::mallopt(M_TOP_PAD, 0);
    ::mallopt(M_ARENA_MAX, 2);
  }

  /// How many pages the allocator has given back while a key held them.
  [[nodiscard]] size_t pinned_pages_returned() const { return pinned_pages_returned_; }

  Range allocate() {
    Area block{nullptr, any_size()};
    const auto call = [&] {
      const size_t mapped_blocks = ::mallinfo2().hblks;
      block.start = static_cast<uint8_t*>(std::malloc(block.size));
      block.is_mapped_block = ::mallinfo2().hblks > mapped_blocks;
    };
    const bool is_in_thread = random_.one_in(3);
    is_in_thread ? std::thread(call).join() : call();
    require_call(block.start != nullptr, "malloc");
    note("malloc {} + {:#x}{}", fmt::ptr(block.start), block.size,
         is_in_thread ? ", in a thread" : "");
    fit_slots(block);
    block.store(random_, 0, block.size);
    const size_t count = block.slots.size();
    return {space_.areas.insert(space_.areas.end(), std::move(block)), 0, count};
  }

  void reallocate() {
    const auto range = space_.pick(is_block);
    if (!range) return;
    Area& block = *range->area;
    const size_t size = any_size();
    const size_t kept = std::min(size, block.size);
    note("realloc {} + {:#x} to {:#x}", fmt::ptr(block.start), block.size, size);
    const size_t mapped_blocks = ::mallinfo2().hblks;
    auto* const start = static_cast<uint8_t*>(std::realloc(block.start, size));
    require_call(start != nullptr, "realloc");
    // glibc resizes a block that has its own mapping with mremap, which takes the pages along.
    if (start == block.start || block.is_mapped_block) {
      if (size < block.size) release(block, size);
    } else {
      release(block, 0);
      block.slots = copied_slots(block, start, kept);
      block.is_mapped_block = ::mallinfo2().hblks > mapped_blocks;
    }
    note("  gave {}", fmt::ptr(start));
    block.start = start;
    block.size = size;
    fit_slots(block);
    block.store(random_, kept, size - kept);
  }

  void free() {
    if (const auto range = space_.pick(is_block)) remove(range->area);
  }

  void remove(Areas::iterator block) {
    const bool trims = random_.one_in(2);
    note("free {} + {:#x}{}", fmt::ptr(block->start), block->size, trims ? ", malloc_trim" : "");
    std::free(block->start);
    if (trims) trim();
    if (block->is_mapped_block) {
      for (const Slot& slot : block->slots) count_returned(slot);
    } else {
      release(*block, 0);
    }
    space_.areas.erase(block);
  }

 private:
  static constexpr size_t kMmapThreshold = 32 * kPageBytes;
  /// An allocator may write this much at each end of what is freed.
  static constexpr size_t kHeaderBytes = 64;

  static bool is_block(const Slot& slot, const Slot&) { return slot.backing == Backing::kHeap; }

  /// tcmalloc has a function of its own for this.
  static void trim() {
    static void* const release = ::dlsym(RTLD_DEFAULT, "MallocExtension_ReleaseFreeMemory");
    if (release != nullptr) reinterpret_cast<void (*)()>(release)();
    ::malloc_trim(0);
  }

  static void fit_slots(Area& block) {
    block.slots.resize(pages_spanned(block.start, block.size));
    for (Slot& slot : block.slots) {
      if (!slot.page) slot = {new_page(), Backing::kHeap};
    }
  }

  /// New pages for a block at `start` that has the first `size` bytes of `from`.
  static std::vector<Slot> copied_slots(const Area& from, uint8_t* start, size_t size) {
    Area to{start, size};
    fit_slots(to);
    const auto byte = [](const Area& area, size_t offset) -> uint8_t& {
      offset += offset_in_page(area.start);
      return area.slots[offset / kPageBytes].page->bytes[offset % kPageBytes];
    };
    for (size_t offset = 0; offset < size; ++offset) byte(to, offset) = byte(from, offset);
    return to.slots;
  }

  static bool has_gone_back(uint8_t* page) {
    Page seen;
    return !try_read(page, seen.bytes) || seen.bytes == Page().bytes;
  }

  /// tcmalloc keeps blocks of up to 256 KiB in its caches.
  size_t any_size() {
    static constexpr std::array<size_t, 5> kLimits{300, kMmapThreshold, kMmapThreshold,
                                                   2 * kMmapThreshold, 6 * kMmapThreshold};
    return random_.between(1, *random_.any_of(kLimits));
  }

  void count_returned(const Slot& slot) {
    if (slot.page.use_count() > 1) ++pinned_pages_returned_;
  }

  /// Call it before anything else is allocated, once all but `kept` bytes have been freed.
  void release(const Area& block, size_t kept) {
    const size_t first = (offset_in_page(block.start) + kept) / kPageBytes;
    for (size_t index = first; index < block.slots.size(); ++index) {
      uint8_t* const page = block.page_address(index);
      const bool is_inside = page >= block.start + kept + kHeaderBytes &&
                             page + kPageBytes + kHeaderBytes <= block.start + block.size;
      if (is_inside && has_gone_back(page)) {
        count_returned(block.slots[index]);
      } else {
        block.slots[index].page->is_recycled = true;
      }
    }
  }

  AddressSpace& space_;
  Random& random_;
  size_t pinned_pages_returned_ = 0;
};

}  // namespace urnic::pinning
