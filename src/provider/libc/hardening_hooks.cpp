// The C library's calls by which a program gives up rights. Each goes on unchanged.

#include <sys/syscall.h>
#include <sys/types.h>

#include <array>
#include <cstdarg>

#include "provider/libc/hook.h"
#include "provider/process/hardening.h"

namespace urnic::provider {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and parameter lists.

/// For a function with integer arguments that makes the system call `number`.
#define URNIC_HARDENING_HOOK(name, number, parameters, ...) \
  URNIC_HOOK(int, name, parameters) {                       \
    prepare_for_call(number, __VA_ARGS__);                  \
    return next_##name()(__VA_ARGS__);                      \
  }

// NOLINTEND(bugprone-macro-parentheses)

URNIC_HARDENING_HOOK(setuid, SYS_setuid, (uid_t id), id)
URNIC_HARDENING_HOOK(seteuid, SYS_setresuid, (uid_t id), id)
URNIC_HARDENING_HOOK(setfsuid, SYS_setfsuid, (uid_t id), id)
URNIC_HARDENING_HOOK(setreuid, SYS_setreuid, (uid_t real, uid_t effective), real, effective)
URNIC_HARDENING_HOOK(setresuid, SYS_setresuid, (uid_t real, uid_t effective, uid_t saved), real,
                     effective, saved)
URNIC_HARDENING_HOOK(setgid, SYS_setgid, (gid_t id), id)
URNIC_HARDENING_HOOK(setegid, SYS_setresgid, (gid_t id), id)
URNIC_HARDENING_HOOK(setfsgid, SYS_setfsgid, (gid_t id), id)
URNIC_HARDENING_HOOK(setregid, SYS_setregid, (gid_t real, gid_t effective), real, effective)
URNIC_HARDENING_HOOK(setresgid, SYS_setresgid, (gid_t real, gid_t effective, gid_t saved), real,
                     effective, saved)
URNIC_HARDENING_HOOK(unshare, SYS_unshare, (int kinds), kinds)
URNIC_HARDENING_HOOK(setns, SYS_setns, (int fd, int kinds), fd, kinds)

URNIC_HOOK(int, chroot, (const char* path)) {
  prepare_for_call(SYS_chroot);
  return next_chroot()(path);
}

URNIC_HOOK(int, pivot_root, (const char* new_root, const char* old_root)) {
  prepare_for_call(SYS_pivot_root);
  return next_pivot_root()(new_root, old_root);
}

URNIC_HOOK(int, mount,
           (const char* source, const char* target, const char* type, unsigned long flags,
            const void* options)) {
  prepare_for_call(SYS_mount);
  return next_mount()(source, target, type, flags, options);
}

URNIC_HOOK(int, prctl, (int option, ...)) {
  std::array<long, 4> words{};
  va_list rest;
  va_start(rest, option);
  for (long& word : words) word = va_arg(rest, long);
  va_end(rest);
  prepare_for_call(SYS_prctl, option, words[0]);
  return next_prctl()(option, words[0], words[1], words[2], words[3]);
}

}  // namespace urnic::provider
