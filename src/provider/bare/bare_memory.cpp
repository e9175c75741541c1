#include "provider/bare/bare_memory.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace urnic::provider {
namespace {

/// Never destroyed, as a program may deregister from its own exit handlers.
std::pmr::memory_resource& bare_pool() {
  alignas(BareHeap) static std::array<std::byte, sizeof(BareHeap)> storage;
  static constinit BareHeap* heap = nullptr;
  if (heap == nullptr) heap = new (storage.data()) BareHeap;
  return *heap->resource();
}

}  // namespace

void* BareHeap::MappedBlocks::do_allocate(size_t bytes, size_t /*alignment*/) {
  const Range block = map_aside(pages_touched(0, bytes).length());
  if (block.is_empty()) {
    constexpr std::string_view kMessage =
        "urnic: the process has run out of memory or of mappings, so the shim cannot keep track "
        "of registered memory\n";
    bare_call(SYS_write, STDERR_FILENO, kMessage.data(), kMessage.size());
    std::abort();
  }
  return reinterpret_cast<void*>(block.start);
}

void BareHeap::MappedBlocks::do_deallocate(void* block, size_t bytes, size_t /*alignment*/) {
  unmap_pages(pages_touched(reinterpret_cast<uintptr_t>(block), bytes));
}

uint64_t page_size() { return ::getpagesize(); }

Range pages_touched(uint64_t address, uint64_t length) {
  const uint64_t mask = ~(page_size() - 1);
  const uint64_t start = std::min(address, mask);
  return {start & mask, (start + std::min(length, mask - start) + ~mask) & mask};
}

Range map_aside(uint64_t length, int protection, int flags) {
  // The kernel places mappings downwards from the libraries, and takes a hint where there is room.
  constexpr uint64_t kZoneBytes = uint64_t{1} << 37;
  static constinit std::atomic<uint64_t> used = 0;
  const uint64_t zone = reinterpret_cast<uintptr_t>(&used) - 2 * kZoneBytes;
  const uint64_t hint = pages_touched(zone + used.fetch_add(length) % kZoneBytes, 0).start;
  const long start = bare_call(SYS_mmap, hint, length, protection, kAnonymous | flags, -1, 0);
  return start < 0 ? Range{} : Range{static_cast<uint64_t>(start), start + length};
}

bool copy_pages(Range pages, int protection, Range to) {
  const bool is_readable = (protection & PROT_READ) != 0;
  if (!map_over(to, kReadWrite, kAnonymous) || (!is_readable && !protect_pages(pages, PROT_READ))) {
    return false;
  }
  // This finds the pages that a load would fault on. Linux before 5.14 does not know the advice.
  const long fault = advise_pages(pages, MADV_POPULATE_READ);
  const bool is_there = fault == 0 || advise_pages({}, MADV_POPULATE_READ) != 0;
  if (is_there) {
    tools::copy_unseen(reinterpret_cast<void*>(to.start), reinterpret_cast<void*>(pages.start),
                       pages.length());
  }
  if (!is_readable) protect_pages(pages, protection);
  return is_there;
}

void* bare_allocate(size_t bytes) { return bare_pool().allocate(bytes); }

void bare_free(void* memory, size_t bytes) { bare_pool().deallocate(memory, bytes); }

}  // namespace urnic::provider
