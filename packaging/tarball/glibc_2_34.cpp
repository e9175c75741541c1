// The functions that GCC's static libraries call and glibc 2.34 lacks. They are hidden, so a
// program under the shim still gets its own C library's.

#include <dlfcn.h>
#include <link.h>
#include <sys/random.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <span>

namespace {

struct ObjectSearch {
  uintptr_t address;
  void* unwind_table = nullptr;
};

int examine_object(dl_phdr_info* object, size_t /*size*/, void* argument) {
  auto& search = *static_cast<ObjectSearch*>(argument);
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const auto holds_address = [&](const ElfW(Phdr) & segment) {
    return segment.p_type == PT_LOAD &&
           search.address - (object->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_address)) return 0;
  for (const auto& segment : segments) {
    if (segment.p_type != PT_GNU_EH_FRAME) continue;
    search.unwind_table = reinterpret_cast<void*>(object->dlpi_addr + segment.p_vaddr);
  }
  return 1;
}

}  // namespace

/// From glibc 2.35. Its one caller is libgcc's unwinder, which on x86-64 and aarch64 reads only
/// `dlfo_eh_frame`.
[[gnu::visibility("hidden")]] int find_object(void* address,
                                              dl_find_object* result) __asm__("_dl_find_object");
int find_object(void* address, dl_find_object* result) {
  ObjectSearch search{reinterpret_cast<uintptr_t>(address)};
  if (::dl_iterate_phdr(examine_object, &search) == 0) return -1;
  *result = {};
  result->dlfo_eh_frame = search.unwind_table;
  return 0;
}

/// From glibc 2.36, for std::random_device. It has no way to fail.
[[gnu::visibility("hidden")]] uint32_t random_word() __asm__("arc4random");
uint32_t random_word() {
  uint32_t word = 0;
  while (::getrandom(&word, sizeof(word), 0) < 0) {
    if (errno != EINTR) std::abort();
  }
  return word;
}
