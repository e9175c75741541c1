// A program that opens libibverbs by name, as NCCL does, gets the shim's handle. Lookups on it find
// our functions first, and the stock library's for the rest.
//
// The C library takes its caller from the return address, to use that object's RUNPATH, $ORIGIN and
// namespace. So the hook must jump to it, and not call it.

#include <string_view>

#include "provider/libc/hook.h"

namespace urnic::provider {

/// Returned in two registers.
struct DlopenTarget {
  void* (*function)(const char*, int);
  const char* file;
};

extern "C" [[gnu::visibility("hidden"), gnu::used]] DlopenTarget urnic_dlopen_target(
    const char* file) {
  static std::atomic<void*> cache;
  std::string_view name = file != nullptr ? file : "";
  name.remove_prefix(name.rfind('/') + 1);
  const bool is_verbs = name == "libibverbs.so" || name == "libibverbs.so.1";
  // An object that is already loaded answers to its SONAME, wherever its file is.
  return {next_of<void*(const char*, int)>(cache, "dlopen"), is_verbs ? URNIC_SONAME : file};
}

#ifdef __x86_64__

extern "C" [[gnu::naked]] void hook_dlopen() __asm__("dlopen");
void hook_dlopen() {
  // The push keeps the flags, and aligns the stack.
  __asm__(
      "push %rsi\n"
      ".cfi_adjust_cfa_offset 8\n"
      "call urnic_dlopen_target\n"
      "pop %rsi\n"
      ".cfi_adjust_cfa_offset -8\n"
      "mov %rdx, %rdi\n"
      "jmp *%rax\n");
}

#else

extern "C" void* hook_dlopen(const char* file, int flags) __asm__("dlopen");
[[gnu::optimize("O2", "optimize-sibling-calls")]] void* hook_dlopen(const char* file, int flags) {
  const DlopenTarget target = urnic_dlopen_target(file);
  return target.function(target.file, flags);
}

#endif

}  // namespace urnic::provider
