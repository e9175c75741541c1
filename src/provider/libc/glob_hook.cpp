// glob() lists directories with calls that no hook sees, unless it is handed functions to use.

#include <dirent.h>
#include <glob.h>
#include <sys/stat.h>

#include "provider/libc/hook.h"

// The C library has two versions of glob(). Callers of the older one may leave gl_lstat unset, so
// each caller must get the version that it was linked with.
#ifdef __x86_64__
#define URNIC_OLD_GLOB "GLIBC_2.2.5"
#else
#define URNIC_OLD_GLOB "GLIBC_2.17"
#endif
#define URNIC_NEW_GLOB "GLIBC_2.27"

namespace urnic::provider {
namespace {

static_assert(sizeof(glob_t) == sizeof(glob64_t), "one function serves both");

using GlobError = int (*)(const char*, int);

using Glob = decltype(&::glob);

Glob next_glob(std::atomic<Glob>& cache, const char* version) {
  if (cache == nullptr) cache = reinterpret_cast<Glob>(::dlvsym(RTLD_NEXT, "glob", version));
  return cache;
}

int glob_with_hooks(Glob next, const char* pattern, int flags, GlobError on_error, glob_t* found) {
  if (found == nullptr || (flags & GLOB_ALTDIRFUNC) != 0)
    return next(pattern, flags, on_error, found);
  found->gl_opendir = [](const char* path) -> void* { return ::opendir(path); };
  found->gl_readdir = [](void* stream) { return ::readdir(static_cast<DIR*>(stream)); };
  found->gl_closedir = [](void* stream) { ::closedir(static_cast<DIR*>(stream)); };
  found->gl_stat = ::stat;
  found->gl_lstat = ::lstat;
  const int result = next(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
  found->gl_flags &= ~GLOB_ALTDIRFUNC;
  return result;
}

}  // namespace

#define URNIC_GLOB_HOOK(hook, name, at, version)                                               \
  static std::atomic<Glob> hook##_cache;                                                       \
  [[gnu::constructor]] static void look_up_##hook() { next_glob(hook##_cache, version); }      \
  extern "C" int hook(const char* pattern, int flags, GlobError on_error, glob_t* found) {     \
    return glob_with_hooks(next_glob(hook##_cache, version), pattern, flags, on_error, found); \
  }                                                                                            \
  __asm__(".symver " #hook ", " #name at version ", remove");

URNIC_GLOB_HOOK(hook_glob, glob, "@@", URNIC_NEW_GLOB)
URNIC_GLOB_HOOK(hook_glob64, glob64, "@@", URNIC_NEW_GLOB)
URNIC_GLOB_HOOK(hook_old_glob, glob, "@", URNIC_OLD_GLOB)
URNIC_GLOB_HOOK(hook_old_glob64, glob64, "@", URNIC_OLD_GLOB)

}  // namespace urnic::provider
