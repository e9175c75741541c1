// A program that opens libibverbs itself, as NCCL does, loads whichever copy it would have loaded
// without the shim. When it looks up a verb there that the shim also has, it gets the shim's.
//
// For RTLD_NEXT and RTLD_DEFAULT, the C library takes its caller from the return address. So the
// hooks must jump to it, and not call it.

#include <dlfcn.h>

#include <cstring>

#include "provider/daemon/guards.h"
#include "provider/linking/dynamic_linker.h"
#include "provider/verbs/device/devices.h"
#include "provider/verbs/dispatch/stock_library.h"

namespace urnic::provider {
namespace {

void* shim_function(const char* name) {
  void* shim = ::dlopen(URNIC_SONAME, RTLD_LAZY | RTLD_NOLOAD);
  if (shim == nullptr) return nullptr;
  void* function = next_dlsym()(shim, name);
  ::dlclose(shim);
  return function;
}

/// The shim's function in place of `found`, if that is the stock function which it replaces. An
/// older version of a verb stays, and itself calls the current one.
void* substitute_verb(void* handle, const char* name, void* found) {
  if (found == nullptr) return nullptr;
  const KeptErrno kept;
  void* own = nullptr;
  StockLibrary* library = StockLibrary::reached_by(handle);
  if (library != nullptr && library->find(name) == found) {
    own = std::strcmp(name, "ibv_get_device_list") == 0
              ? reinterpret_cast<void*>(device_lister_for(*library))
              : shim_function(name);
  }
  ::dlerror();  // The program's lookup succeeded, whatever became of the shim's.
  return own != nullptr ? own : found;
}

void* look_up_verb(void* handle, const char* name) {
  return substitute_verb(handle, name, next_dlsym()(handle, name));
}

void* look_up_versioned_verb(void* handle, const char* name, const char* version) {
  return substitute_verb(handle, name, next_dlvsym()(handle, name, version));
}

/// A lookup without a handle goes by the order of loading, in which the shim is early.
URNIC_BEFORE_SANITIZERS bool may_miss_shim(void* handle, const char* name) {
  return handle != RTLD_DEFAULT && handle != RTLD_NEXT &&
         (after_prefix(name, "ibv_") != nullptr || after_prefix(name, "_ibv_") != nullptr);
}

}  // namespace

extern "C" [[gnu::visibility("hidden"), gnu::used]] URNIC_BEFORE_SANITIZERS Dlsym
urnic_dlsym_target(void* handle, const char* name) {
  return may_miss_shim(handle, name) ? look_up_verb : next_dlsym();
}

extern "C" [[gnu::visibility("hidden"), gnu::used]] URNIC_BEFORE_SANITIZERS Dlvsym
urnic_dlvsym_target(void* handle, const char* name) {
  return may_miss_shim(handle, name) ? look_up_versioned_verb : next_dlvsym();
}

#ifdef __x86_64__

// The three pushes keep the arguments, and align the stack.
#define URNIC_JUMP_TO_RESULT_OF(chooser) \
  __asm__(                               \
      "push %rdi\n"                      \
      ".cfi_adjust_cfa_offset 8\n"       \
      "push %rsi\n"                      \
      ".cfi_adjust_cfa_offset 8\n"       \
      "push %rdx\n"                      \
      ".cfi_adjust_cfa_offset 8\n"       \
      "call " #chooser                   \
      "\n"                               \
      "pop %rdx\n"                       \
      ".cfi_adjust_cfa_offset -8\n"      \
      "pop %rsi\n"                       \
      ".cfi_adjust_cfa_offset -8\n"      \
      "pop %rdi\n"                       \
      ".cfi_adjust_cfa_offset -8\n"      \
      "jmp *%rax\n")

extern "C" [[gnu::naked]] URNIC_BEFORE_SANITIZERS void hook_dlsym() __asm__("dlsym");
void hook_dlsym() { URNIC_JUMP_TO_RESULT_OF(urnic_dlsym_target); }

extern "C" [[gnu::naked]] URNIC_BEFORE_SANITIZERS void hook_dlvsym() __asm__("dlvsym");
void hook_dlvsym() { URNIC_JUMP_TO_RESULT_OF(urnic_dlvsym_target); }

#else

// GCC has no naked functions for AArch64. `hint 34` is the landing pad `bti c`, and a jump through
// x16 may land on such a pad.
// clang-format off
#define URNIC_JUMP_TO_RESULT_OF(name, chooser) \
  __asm__(".pushsection .text\n"               \
          ".balign 4\n"                        \
          ".globl " #name "\n"                 \
          ".type " #name ", %function\n"       \
          #name ":\n"                          \
          ".cfi_startproc\n"                   \
          "hint 34\n"                          \
          "stp x0, x1, [sp, -32]!\n"           \
          ".cfi_adjust_cfa_offset 32\n"        \
          "stp x2, x30, [sp, 16]\n"            \
          ".cfi_offset x30, -8\n"              \
          "bl " #chooser "\n"                  \
          "mov x16, x0\n"                      \
          "ldp x2, x30, [sp, 16]\n"            \
          ".cfi_restore x30\n"                 \
          "ldp x0, x1, [sp], 32\n"             \
          ".cfi_adjust_cfa_offset -32\n"       \
          "br x16\n"                           \
          ".cfi_endproc\n"                     \
          ".size " #name ", . - " #name "\n"   \
          ".popsection\n")
// clang-format on

URNIC_JUMP_TO_RESULT_OF(dlsym, urnic_dlsym_target);
URNIC_JUMP_TO_RESULT_OF(dlvsym, urnic_dlvsym_target);

#endif

}  // namespace urnic::provider
