#include "provider/process/hardening.h"

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>

#include "provider/bare/bare_call.h"
#include "provider/daemon/guards.h"
#include "provider/process/memory_access.h"
#include "provider/process/standby.h"

namespace urnic::provider {
namespace {

/// 0 until the shim's constructors have run.
constinit std::atomic<long> owner_of_memory = 0;

/// A child of vfork() shares the shim's variables, but has descriptors of its own.
bool owns_memory() { return owner_of_memory == 0 || owner_of_memory == bare_call(SYS_getpid); }

/// A process stops being dumpable when an effective id changes, and its files in /proc become
/// root's.
void prepare_for_ids(long call_for_current_id, std::initializer_list<long> ids) {
  const auto current = static_cast<id_t>(bare_call(call_for_current_id));
  const auto differs = [&](long id) {
    return static_cast<id_t>(id) != current && static_cast<id_t>(id) != static_cast<id_t>(-1);
  };
  if (std::ranges::any_of(ids, differs) && owns_memory()) keep_own_memory();
}

/// Neither /proc nor the daemon's socket may be reachable after the program's call.
void prepare_for_other_files() {
  if (!owns_memory()) return;
  const KeptErrno kept;
  keep_own_memory();
  keep_standby_connection();
}

void prepare_for_prctl(int option, long value) {
  // Landlock, which can forbid opening files in /proc, comes after PR_SET_NO_NEW_PRIVS.
  const bool closes_proc =
      (option == PR_SET_DUMPABLE && value == 0) || option == PR_SET_NO_NEW_PRIVS;
  if (closes_proc && owns_memory()) keep_own_memory();
  if (option == PR_SET_PTRACER && owns_memory()) note_chosen_tracer(value);
}

[[gnu::constructor]] void watch_forks_for_hardening() {
  owner_of_memory = bare_call(SYS_getpid);
  ::pthread_atfork(nullptr, nullptr, start_afresh_after_fork);
}

}  // namespace

void prepare_for_call(long number, long first, long second, long third) {
  switch (number) {
    case SYS_setuid:
    case SYS_setfsuid: return prepare_for_ids(SYS_geteuid, {first});
    case SYS_setreuid: return prepare_for_ids(SYS_geteuid, {first, second});
    case SYS_setresuid: return prepare_for_ids(SYS_geteuid, {first, second, third});
    case SYS_setgid:
    case SYS_setfsgid: return prepare_for_ids(SYS_getegid, {first});
    case SYS_setregid: return prepare_for_ids(SYS_getegid, {first, second});
    case SYS_setresgid: return prepare_for_ids(SYS_getegid, {first, second, third});
    case SYS_prctl: return prepare_for_prctl(static_cast<int>(first), second);
    case SYS_unshare:
      if ((first & CLONE_NEWNS) != 0) prepare_for_other_files();
      return;
    case SYS_setns:
      if (const auto kinds = static_cast<int>(second); kinds == 0 || (kinds & CLONE_NEWNS) != 0) {
        prepare_for_other_files();
      }
      return;
    case SYS_chroot:
    case SYS_pivot_root:
    case SYS_mount: return prepare_for_other_files();
    default: return;
  }
}

void start_afresh_after_fork() {
  const KeptErrno kept;
  owner_of_memory = bare_call(SYS_getpid);
  forget_parents_memory();
}

}  // namespace urnic::provider
