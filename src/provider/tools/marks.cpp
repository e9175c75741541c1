#include "provider/tools/marks.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <valgrind/memcheck.h>

#include <cstring>

#include "provider/linking/dynamic_linker.h"
#include "provider/tools/sanitizer_interface.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): libstdc++'s names.
namespace __gnu_cxx {
[[gnu::weak]] void __freeres() noexcept;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace urnic::provider::tools {
namespace {

void* first_byte_of(Range bytes) { return reinterpret_cast<void*>(bytes.start); }

bool is_under_asan() { return __asan_poison_memory_region != nullptr; }

void* (*unintercepted_memmove)(void*, const void*, size_t) = ::memmove;
int (*unintercepted_memcmp)(const void*, const void*, size_t) = ::memcmp;

/// A sanitizer's runtime takes the names of both functions, so they are looked up in the C library.
[[gnu::constructor]] void find_unintercepted_functions() {
  if (!is_under_sanitizer()) return;
  void* libc = ::dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
  if (libc == nullptr) return;
  unintercepted_memmove =
      reinterpret_cast<decltype(unintercepted_memmove)>(next_dlsym()(libc, "memmove"));
  unintercepted_memcmp =
      reinterpret_cast<decltype(unintercepted_memcmp)>(next_dlsym()(libc, "memcmp"));
}

/// Valgrind has a program's C++ runtime free its reserve for exceptions, but cannot find the
/// shim's, which is private.
[[gnu::destructor]] void free_exception_reserve() {
  if (is_under_valgrind() && __gnu_cxx::__freeres != nullptr) __gnu_cxx::__freeres();
}

void (*on_sanitizer_allocation)(Range block);
void (*on_sanitizer_free)(Range block);

Range heap_block(const volatile void* block, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(block);
  return {start, start + size};
}

}  // namespace

bool is_under_valgrind() { return RUNNING_ON_VALGRIND != 0; }

bool is_under_tsan() { return __tsan_acquire != nullptr; }

bool is_under_sanitizer() { return is_under_asan() || is_under_tsan(); }

bool forbid_access(Range bytes) {
  if (is_under_asan()) {
    if (__asan_region_is_poisoned(first_byte_of(bytes), bytes.length()) != nullptr) return false;
    __asan_poison_memory_region(first_byte_of(bytes), bytes.length());
    return true;
  }
  // Of Valgrind's tools, only Memcheck answers the request.
  return is_under_valgrind() && !is_forbidden_by_valgrind(bytes) &&
         VALGRIND_MAKE_MEM_NOACCESS(bytes.start, bytes.length()) != 0;
}

void allow_access(Range bytes) {
  if (is_under_asan()) __asan_unpoison_memory_region(first_byte_of(bytes), bytes.length());
  VALGRIND_MAKE_MEM_DEFINED(bytes.start, bytes.length());
}

void mark_initialised(Range bytes) {
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(bytes.start, bytes.length());
}

void mark_uninitialised(Range bytes) {
  // The request would also make forbidden bytes accessible.
  if (!is_forbidden_by_valgrind(bytes)) VALGRIND_MAKE_MEM_UNDEFINED(bytes.start, bytes.length());
}

bool is_forbidden_by_valgrind(Range bytes) {
  if (!is_under_valgrind()) return false;
  const MutedValgrind muted;
  return VALGRIND_CHECK_MEM_IS_ADDRESSABLE(bytes.start, bytes.length()) != 0;
}

MutedValgrind::MutedValgrind() { VALGRIND_DISABLE_ERROR_REPORTING; }

MutedValgrind::~MutedValgrind() { VALGRIND_ENABLE_ERROR_REPORTING; }

void note_changed_code(Range code) { VALGRIND_DISCARD_TRANSLATIONS(code.start, code.length()); }

void note_bare_close(int fd) {
  if (__sanitizer_syscall_pre_impl_close != nullptr) __sanitizer_syscall_pre_impl_close(fd);
}

void copy_unseen(void* destination, const void* source, size_t length) {
  if (!is_under_valgrind()) {
    unintercepted_memmove(destination, source, length);
    return;
  }
  const MutedValgrind muted;
  unintercepted_memmove(destination, source, length);
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(destination, length);
}

bool are_equal_unseen(const void* first, const void* second, size_t length) {
  if (!is_under_valgrind()) return unintercepted_memcmp(first, second, length) == 0;
  const MutedValgrind muted;
  int order = unintercepted_memcmp(first, second, length);
  VALGRIND_MAKE_MEM_DEFINED(&order, sizeof(order));
  return order == 0;
}

bool watch_sanitizer_heap(void (*allocated)(Range block), void (*freed)(Range block)) {
  if (!is_under_sanitizer() || __sanitizer_install_malloc_and_free_hooks == nullptr) return false;
  on_sanitizer_allocation = allocated;
  on_sanitizer_free = freed;
  const auto after_allocation = [](const volatile void* block, size_t size) {
    if (block != nullptr) on_sanitizer_allocation(heap_block(block, size));
  };
  const auto before_free = [](const volatile void* block) {
    // A wild or second free() is left for the sanitizer to report as what it is.
    if (__sanitizer_get_ownership(block) != 0)
      on_sanitizer_free(heap_block(block, __sanitizer_get_allocated_size(block)));
  };
  return __sanitizer_install_malloc_and_free_hooks(after_allocation, before_free) != 0;
}

}  // namespace urnic::provider::tools
