// Standing in for a function of the C library. Each hook has a name of its own and takes the
// library's through an assembler label, which keeps the headers' renaming and fortifying macros out
// of the way.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cerrno>

namespace urnic::provider {

/// No guarded static, because a hook may run inside another, or before any constructor.
template <typename Function>
Function* next_of(std::atomic<void*>& cache, const char* name) {
  void* function = cache.load(std::memory_order_relaxed);
  if (function == nullptr)
    cache.store(function = ::dlsym(RTLD_NEXT, name), std::memory_order_relaxed);
  return reinterpret_cast<Function*>(function);
}

inline int fail_with(int error) {
  errno = error;
  return -1;
}

}  // namespace urnic::provider

/// Starts the definition of hook_NAME, which can pass the call on to next_NAME(). That is looked up
/// as the shim is loaded: dlsym takes the dynamic linker's lock and resets dlerror(), which no
/// caller of these functions expects.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists.
#define URNIC_HOOK(Result, name, parameters)               \
  extern "C" Result hook_##name parameters __asm__(#name); \
  static auto* next_##name() {                             \
    static std::atomic<void*> cache;                       \
    return next_of<Result parameters>(cache, #name);       \
  }                                                        \
  [[gnu::constructor]] static void look_up_##name() {      \
    if (next_##name() == nullptr) ::dlerror();             \
  }                                                        \
  Result hook_##name parameters
// NOLINTEND(bugprone-macro-parentheses)
