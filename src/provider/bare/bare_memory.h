// Memory of the shim's own, for code that runs inside the program's allocator and so cannot use it.
// bare_allocate() and all that is built on it need the MemoryLock.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <map>
#include <memory_resource>
#include <utility>
#include <vector>

#include "provider/bare/bare_call.h"
#include "provider/bare/range.h"
#include "provider/tools/marks.h"

namespace urnic::provider {

inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
inline constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

uint64_t page_size();
/// The pages that hold any of those bytes.
Range pages_touched(uint64_t address, uint64_t length);
/// The pages that a system call names. Empty for an address that the kernel will refuse.
inline Range pages_named(uint64_t address, uint64_t length) {
  return address % page_size() == 0 ? pages_touched(address, length) : Range{};
}

/// The pages that a call to unmap or drop names. Empty if the kernel will refuse the address, or if
/// they hold the caller's stack, as they do when the length is negative.
inline Range pages_to_lose(uint64_t address, uint64_t length) {
  const Range pages = pages_named(address, length);
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  return pages.overlaps({frame, frame + 1}) ? Range{} : pages;
}

/// Maps zeroed pages far from the program's mappings, so as not to fill a hole that the program has
/// just made and means to use again. Empty if there is no room.
Range map_aside(uint64_t length, int protection = kReadWrite, int flags = 0);

inline bool map_over(Range pages, int protection, int flags, int fd = -1, uint64_t offset = 0) {
  return bare_call(SYS_mmap, pages.start, pages.length(), protection, flags | MAP_FIXED, fd,
                   offset) >= 0;
}
inline void unmap_pages(Range pages) { bare_call(SYS_munmap, pages.start, pages.length()); }
inline bool protect_pages(Range pages, int protection) {
  return bare_call(SYS_mprotect, pages.start, pages.length(), protection) == 0;
}
/// Returns 0 or a negated errno.
inline long advise_pages(Range pages, int advice) {
  return bare_call(SYS_madvise, pages.start, pages.length(), advice);
}
/// Moves pages that all lie in one area. Returns 0 or a negated errno.
inline long move_pages_to(Range pages, uint64_t to, int flags = 0) {
  return std::min(0L, bare_call(SYS_mremap, pages.start, pages.length(), pages.length(),
                                flags | MREMAP_MAYMOVE | MREMAP_FIXED, to));
}
/// The system call here fails for pages that `mlock` holds, and does nothing to other pages.
inline bool has_locked_pages(Range pages) {
  // Valgrind takes the call for a read of the pages.
  const tools::MutedValgrind muted;
  return bare_call(SYS_msync, pages.start, pages.length(), MS_INVALIDATE) == -EBUSY;
}
/// Maps anonymous memory over `to`, and copies the pages there, whatever their protection is.
bool copy_pages(Range pages, int protection, Range to);

/// It ends the process if there is no memory, since a hook has no way to fail. Its user locks it.
class BareHeap {
 public:
  std::pmr::memory_resource* resource() { return &pool_; }

 private:
  class MappedBlocks final : public std::pmr::memory_resource {
    void* do_allocate(size_t bytes, size_t alignment) override;
    void do_deallocate(void* block, size_t bytes, size_t alignment) override;
    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }
  };

  MappedBlocks blocks_;
  // A pool aligns each chunk to the size of its blocks, and mmap() aligns only to a page.
  std::pmr::unsynchronized_pool_resource pool_{{.largest_required_pool_block = 4096}, &blocks_};
};

void* bare_allocate(size_t bytes);
void bare_free(void* memory, size_t bytes);

template <typename Type>
struct BareAllocator {
  using value_type = Type;

  BareAllocator() = default;
  template <typename Other>
  explicit BareAllocator(const BareAllocator<Other>& /*other*/) {}
  bool operator==(const BareAllocator&) const = default;

  // NOLINTBEGIN(bugprone-sizeof-expression): the type may well be a pointer.
  Type* allocate(size_t count) { return static_cast<Type*>(bare_allocate(count * sizeof(Type))); }
  void deallocate(Type* memory, size_t count) { bare_free(memory, count * sizeof(Type)); }
  // NOLINTEND(bugprone-sizeof-expression)
};

template <typename Type>
using BareVector = std::vector<Type, BareAllocator<Type>>;
template <typename Key, typename Value>
using BareMap = std::map<Key, Value, std::less<>, BareAllocator<std::pair<const Key, Value>>>;

template <typename Type, typename... Arguments>
Type* bare_new(Arguments&&... arguments) {
  return new (bare_allocate(sizeof(Type))) Type{std::forward<Arguments>(arguments)...};
}

template <typename Type>
void bare_delete(Type* object) {
  object->~Type();
  bare_free(object, sizeof(Type));
}

}  // namespace urnic::provider
