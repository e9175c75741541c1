// The C library's calls by which a program gives up rights. Each goes on unchanged.

#include <sys/syscall.h>
#include <sys/types.h>

#include <array>
#include <cstdarg>
#include <cstdlib>

#include "abi/explanation.h"
#include "provider/explain/explain.h"
#include "provider/libc/hook.h"
#include "provider/process/hardening.h"

namespace urnic::provider {
namespace {

/// Passes on the result of a call that changes the user or the groups. If the call failed because
/// the namespace of `urnic run` has no other user, it says so.
int explain_id_change(const char* name, int result) {
  const char* reason = result == -1 ? ::secure_getenv(abi::kOneUserVariable) : nullptr;
  if (reason == nullptr) return result;
  const int code = errno;
  report(name, abi::Error(code, std::string("this run has no user but root, as ") + reason));
  return result;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and parameter lists.

/// For a function that changes ids by the system call `number`.
#define URNIC_ID_HOOK(name, number, parameters, ...)             \
  URNIC_HOOK(int, name, parameters) {                            \
    prepare_for_call(number, __VA_ARGS__);                       \
    return explain_id_change(#name, next_##name()(__VA_ARGS__)); \
  }

// NOLINTEND(bugprone-macro-parentheses)

URNIC_ID_HOOK(setuid, SYS_setuid, (uid_t id), id)
URNIC_ID_HOOK(seteuid, SYS_setresuid, (uid_t id), id)
URNIC_ID_HOOK(setfsuid, SYS_setfsuid, (uid_t id), id)
URNIC_ID_HOOK(setreuid, SYS_setreuid, (uid_t real, uid_t effective), real, effective)
URNIC_ID_HOOK(setresuid, SYS_setresuid, (uid_t real, uid_t effective, uid_t saved), real, effective,
              saved)
URNIC_ID_HOOK(setgid, SYS_setgid, (gid_t id), id)
URNIC_ID_HOOK(setegid, SYS_setresgid, (gid_t id), id)
URNIC_ID_HOOK(setfsgid, SYS_setfsgid, (gid_t id), id)
URNIC_ID_HOOK(setregid, SYS_setregid, (gid_t real, gid_t effective), real, effective)
URNIC_ID_HOOK(setresgid, SYS_setresgid, (gid_t real, gid_t effective, gid_t saved), real, effective,
              saved)

URNIC_HOOK(int, setgroups, (size_t count, const gid_t* groups)) {
  return explain_id_change("setgroups", next_setgroups()(count, groups));
}

URNIC_HOOK(int, initgroups, (const char* user, gid_t group)) {
  return explain_id_change("initgroups", next_initgroups()(user, group));
}

URNIC_HOOK(int, unshare, (int kinds)) {
  prepare_for_call(SYS_unshare, kinds);
  return next_unshare()(kinds);
}

URNIC_HOOK(int, setns, (int fd, int kinds)) {
  prepare_for_call(SYS_setns, fd, kinds);
  return next_setns()(fd, kinds);
}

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
