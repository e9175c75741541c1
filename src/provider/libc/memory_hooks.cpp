// The hooks of the calls that change mappings or fork. Each call reaches the shim in several ways:
// from the program, through a hook; from within the C library, through a redirected call; from code
// that has looked the function up in the C library, through a jump at its start; and as a number
// given to syscall(), which is how allocators and other libraries' memory hooks make it. If these
// nest, the outermost hook does the work.

#include "provider/libc/memory_hooks.h"

#include <linux/sched.h>
#include <sys/mman.h>
#include <sys/types.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "provider/bare/kernel_access.h"
#include "provider/libc/hook.h"
#include "provider/linking/call_sites.h"
#include "provider/mappings/forking.h"
#include "provider/mappings/mapping_changes.h"
#include "provider/process/hardening.h"
#include "provider/threads/wait.h"

namespace urnic::provider {
namespace {

uint64_t number_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }
void* pointer_to(long address) { return reinterpret_cast<void*>(address); }

// Each of these passes the call on to `real`.

int watched_munmap(auto* real, void* address, size_t length) {
  return static_cast<int>(
      around_munmap(number_of(address), length, [&] { return real(address, length); }));
}

void* watched_mmap(auto* real, void* address, size_t length, int protection, int flags, int fd,
                   off_t offset) {
  return pointer_to(around_mmap(number_of(address), length, flags, [&] {
    return real(address, length, protection, flags, fd, offset);
  }));
}

void* watched_mremap(auto* real, void* address, size_t length, size_t new_length, int flags,
                     void* new_address) {
  return pointer_to(
      around_mremap({number_of(address), length, new_length, flags, number_of(new_address)},
                    [&] { return real(address, length, new_length, flags, new_address); }));
}

int watched_madvise(auto* real, void* address, size_t length, int advice) {
  return static_cast<int>(around_madvise(number_of(address), length, advice,
                                         [&] { return real(address, length, advice); }));
}

int watched_mprotect(auto* real, void* address, size_t length, int protection) {
  return static_cast<int>(around_mprotect(number_of(address), length, protection, -1,
                                          [&] { return real(address, length, protection); }));
}

int watched_brk(auto* real, void* address) {
  return static_cast<int>(around_brk(number_of(address), [&] { return real(address); }));
}

void* watched_sbrk(auto* real, intptr_t increment) {
  return pointer_to(around_sbrk(increment, [&] { return real(increment); }));
}

void* watched_shmat(auto* real, int id, const void* address, int flags) {
  return pointer_to(
      around_shmat(id, number_of(address), flags, [&] { return real(id, address, flags); }));
}

int watched_shmdt(auto* real, const void* address) {
  return static_cast<int>(around_shmdt(number_of(address), [&] { return real(address); }));
}

/// Not inlined, since a frame with a destructor cannot be cancelled asynchronously.
[[gnu::noinline]] long around_transfer(int process, RealCall call) {
  const TransferLock lock(process);
  return call();
}

void start_child(ForkSnapshot& snapshot, uint64_t flags) {
  const bool has_own_descriptors = (flags & CLONE_FILES) == 0;
  snapshot.install(has_own_descriptors);
  if (has_own_descriptors) start_afresh_after_fork();
}

/// For a call that returns in both processes.
[[gnu::noinline]] long around_fork(uint64_t flags, RealCall call) {
  if (MemoryLock::is_held_here()) return call();
  ForkSnapshot snapshot;
  if (!snapshot.is_ready()) return fail_with(ENOMEM);
  const long child = call();
  if (child == 0) start_child(snapshot, flags);
  return child;
}

pid_t watched_fork(auto* real) {
  return static_cast<pid_t>(around_fork(0, [&] { return real(); }));
}

/// Whether the child has the same memory. Pages cannot move while such a child runs.
bool note_clone(uint64_t flags) {
  if ((flags & (CLONE_VM | CLONE_THREAD | CLONE_VFORK)) == CLONE_VM) note_shared_address_space();
  return (flags & CLONE_VM) != 0;
}

/// The target of a redirected call from within the C library. A library with memory hooks writes a
/// jump over the function that the name resolves to, and expects that function to be the C
/// library's. If it is the shim's, the call must pass through it, or a registration cache would
/// miss an unmapping.
template <typename Function>
struct LibcFunction {
  [[nodiscard]] Function* target() const { return start_of(exported) == start ? own : exported; }

  template <typename Replacement>
  Redirection redirect(const char* name, Function* found_by_name, Replacement* replacement) {
    exported = found_by_name;
    start = start_of(exported);
    return {name, reinterpret_cast<void*>(replacement), reinterpret_cast<void**>(&own)};
  }

  static uint64_t start_of(Function* function) {
    uint64_t bytes = 0;
    std::memcpy(&bytes, reinterpret_cast<const void*>(function), sizeof(bytes));
    return bytes;
  }

  Function* own;
  Function* exported;
  uint64_t start;  ///< the first bytes that `exported` had
};

struct LibcMemory {
  LibcFunction<int(void*, size_t)> munmap;
  LibcFunction<void*(void*, size_t, int, int, int, off_t)> mmap;
  LibcFunction<void*(void*, size_t, size_t, int, ...)> mremap;
  LibcFunction<int(void*, size_t, int)> madvise;
  LibcFunction<int(void*, size_t, int)> mprotect;
  LibcFunction<int(void*)> brk;
  LibcFunction<void*(intptr_t)> sbrk;
  LibcFunction<pid_t()> fork;
};
constinit LibcMemory libc_memory{};

int linker_munmap(void* address, size_t length) {
  const KeptErrno kept;
  return static_cast<int>(around_munmap(number_of(address), length, [&] {
    return bare_call(SYS_munmap, address, length) == 0 ? 0 : -1;
  }));
}

/// plain_syscall() with the signature of the C library's wrapper for that system call.
template <long kNumber, typename Result, typename... Arguments>
Result syscall_as(Arguments... arguments) {
  // NOLINTBEGIN(google-readability-casting): the values are both pointers and integers.
  const std::array<long, 6> words{(long)arguments...};
  return (Result)plain_syscall(kNumber, words[0], words[1], words[2], words[3], words[4], words[5]);
  // NOLINTEND(google-readability-casting)
}

void redirect_entries() {
  const auto redirect = [](const char* name, auto* replacement) {
    redirect_libc_entry(name, reinterpret_cast<void*>(replacement));
  };
  redirect(
      "munmap", +[](void* address, size_t length) {
        return watched_munmap(syscall_as<SYS_munmap, int, void*, size_t>, address, length);
      });
  redirect(
      "mmap", +[](void* address, size_t length, int protection, int flags, int fd, off_t at) {
        return watched_mmap(syscall_as<SYS_mmap, void*, void*, size_t, int, int, int, off_t>,
                            address, length, protection, flags, fd, at);
      });
  redirect(
      "mremap", +[](void* address, size_t length, size_t new_length, int flags, void* to) {
        const bool has_address = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0;
        return watched_mremap(syscall_as<SYS_mremap, void*, void*, size_t, size_t, int, void*>,
                              address, length, new_length, flags, has_address ? to : nullptr);
      });
  redirect(
      "madvise", +[](void* address, size_t length, int advice) {
        return watched_madvise(syscall_as<SYS_madvise, int, void*, size_t, int>, address, length,
                               advice);
      });
  redirect(
      "mprotect", +[](void* address, size_t length, int protection) {
        return watched_mprotect(syscall_as<SYS_mprotect, int, void*, size_t, int>, address, length,
                                protection);
      });
  redirect(
      "shmat", +[](int id, const void* address, int flags) {
        return watched_shmat(syscall_as<SYS_shmat, void*, int, const void*, int>, id, address,
                             flags);
      });
  redirect(
      "shmdt", +[](const void* address) {
        return watched_shmdt(syscall_as<SYS_shmdt, int, const void*>, address);
      });
}

#ifdef __SANITIZE_THREAD__
// A thread's last calls come after the sanitizer has ended it, and must not enter checked code.
constexpr bool kIsUnderSanitizer = true;
#else
constexpr bool kIsUnderSanitizer = false;
#endif

bool redirect_memory_calls() {
  if (kIsUnderSanitizer) return true;
  const std::array redirections{
      libc_memory.munmap.redirect(
          "munmap", ::munmap,
          +[](void* address, size_t length) {
            return watched_munmap(libc_memory.munmap.target(), address, length);
          }),
      libc_memory.mmap.redirect(
          "mmap", ::mmap,
          +[](void* address, size_t length, int protection, int flags, int fd, off_t at) {
            return watched_mmap(libc_memory.mmap.target(), address, length, protection, flags, fd,
                                at);
          }),
      libc_memory.mremap.redirect(
          "mremap", ::mremap,
          +[](void* address, size_t length, size_t new_length, int flags, void* to) {
            return watched_mremap(libc_memory.mremap.target(), address, length, new_length, flags,
                                  to);
          }),
      libc_memory.madvise.redirect(
          "madvise", ::madvise,
          +[](void* address, size_t length, int advice) {
            return watched_madvise(libc_memory.madvise.target(), address, length, advice);
          }),
      libc_memory.mprotect.redirect(
          "mprotect", ::mprotect,
          +[](void* address, size_t length, int protection) {
            return watched_mprotect(libc_memory.mprotect.target(), address, length, protection);
          }),
      libc_memory.brk.redirect(
          "brk", ::brk,
          +[](void* address) { return watched_brk(libc_memory.brk.target(), address); }),
      libc_memory.sbrk.redirect(
          "sbrk", ::sbrk,
          +[](intptr_t increment) { return watched_sbrk(libc_memory.sbrk.target(), increment); }),
      libc_memory.fork.redirect(
          "_Fork", ::_Fork, +[] { return watched_fork(libc_memory.fork.target()); }),
  };
  if (!redirect_libc_calls(redirections)) return false;
  redirect_linker_unmapping(reinterpret_cast<void*>(linker_munmap));
  redirect_entries();
  return true;
}

/// The code is changed while the process has one thread.
[[gnu::constructor]] void redirect_at_start() { watch_libc_memory_calls(); }

/// What a child of clone() does before its function.
struct CloneStart {
  static int run(void* erased) {
    auto& start = *static_cast<CloneStart*>(erased);
    start_child(*start.snapshot, start.flags);
    start.snapshot.reset();
    return start.function(start.argument);
  }

  int (*function)(void*);
  void* argument;
  int flags;
  const void* stack;
  std::optional<ForkSnapshot> snapshot{std::in_place, stack};
};

}  // namespace

bool watch_libc_memory_calls() {
  static const bool is_watching = redirect_memory_calls();
  return is_watching;
}

URNIC_HOOK(int, munmap, (void* address, size_t length)) {
  return watched_munmap(next_munmap(), address, length);
}

URNIC_HOOK(void*, mmap,
           (void* address, size_t length, int protection, int flags, int fd, off_t at)) {
  return watched_mmap(next_mmap(), address, length, protection, flags, fd, at);
}

URNIC_HOOK(void*, mmap64,
           (void* address, size_t length, int protection, int flags, int fd, off_t at)) {
  return watched_mmap(next_mmap64(), address, length, protection, flags, fd, at);
}

// Optional arguments that are integers or pointers arrive as fixed ones do.
URNIC_HOOK(void*, mremap, (void* address, size_t length, size_t new_length, int flags, void* to)) {
  return watched_mremap(next_mremap(), address, length, new_length, flags, to);
}

URNIC_HOOK(int, madvise, (void* address, size_t length, int advice)) {
  return watched_madvise(next_madvise(), address, length, advice);
}

// posix_madvise ignores POSIX_MADV_DONTNEED, and gives any other advice to the kernel.
URNIC_HOOK(int, posix_madvise, (void* address, size_t length, int advice)) {
  if (advice == POSIX_MADV_DONTNEED) return 0;
  const KeptErrno kept;
  return watched_madvise(next_madvise(), address, length, advice) == 0 ? 0 : errno;
}

URNIC_HOOK(ssize_t, process_madvise,
           (int process, const iovec* ranges, size_t count, int advice, unsigned flags)) {
  const auto call = [&] {
    return syscall_as<SYS_process_madvise, long>(process, ranges, count, advice, flags);
  };
  return around_process_madvise(process, ranges, count, advice, flags, call);
}

URNIC_HOOK(ssize_t, process_vm_readv,
           (pid_t process, const iovec* local, size_t local_count, const iovec* remote,
            size_t remote_count, unsigned long flags)) {
  const TransferLock lock(process);
  return next_process_vm_readv()(process, local, local_count, remote, remote_count, flags);
}

URNIC_HOOK(ssize_t, process_vm_writev,
           (pid_t process, const iovec* local, size_t local_count, const iovec* remote,
            size_t remote_count, unsigned long flags)) {
  const TransferLock lock(process);
  return next_process_vm_writev()(process, local, local_count, remote, remote_count, flags);
}

URNIC_HOOK(int, mprotect, (void* address, size_t length, int protection)) {
  return watched_mprotect(next_mprotect(), address, length, protection);
}

URNIC_HOOK(int, pkey_mprotect, (void* address, size_t length, int protection, int key)) {
  return static_cast<int>(around_mprotect(number_of(address), length, protection, key, [&] {
    return next_pkey_mprotect()(address, length, protection, key);
  }));
}

URNIC_HOOK(int, brk, (void* address)) { return watched_brk(next_brk(), address); }

URNIC_HOOK(void*, sbrk, (intptr_t increment)) { return watched_sbrk(next_sbrk(), increment); }

URNIC_HOOK(void*, shmat, (int id, const void* address, int flags)) {
  return watched_shmat(next_shmat(), id, address, flags);
}

URNIC_HOOK(int, shmdt, (const void* address)) { return watched_shmdt(next_shmdt(), address); }

URNIC_HOOK(pid_t, _Fork, ()) { return watched_fork(next__Fork()); }

URNIC_HOOK(int, clone,
           (int (*function)(void*), void* stack, int flags, void* argument, pid_t* parent_tid,
            void* tls, pid_t* child_tid)) {
  if (note_clone(flags) || function == nullptr || MemoryLock::is_held_here()) {
    return next_clone()(function, stack, flags, argument, parent_tid, tls, child_tid);
  }
  CloneStart start{function, argument, flags, stack};
  if (!start.snapshot->is_ready()) return fail_with(ENOMEM);
  return next_clone()(CloneStart::run, stack, flags, &start, parent_tid, tls, child_tid);
}

URNIC_HOOK(long, syscall,
           (long number, long first, long second, long third, long fourth, long fifth,
            long sixth)) {
  const auto call = [&] {
    return next_syscall()(number, first, second, third, fourth, fifth, sixth);
  };
  const auto as_int = [](long argument) { return static_cast<int>(argument); };
  const auto as_size = [](long argument) { return static_cast<uint64_t>(argument); };
  switch (number) {
    case SYS_munmap: return around_munmap(first, second, call);
    case SYS_mmap: return around_mmap(first, second, as_int(fourth), call);
    case SYS_mremap:
      return around_mremap(
          {as_size(first), as_size(second), as_size(third), as_int(fourth), as_size(fifth)}, call);
    case SYS_madvise: return around_madvise(first, second, as_int(third), call);
    case SYS_process_madvise:
      return around_process_madvise(as_int(first), reinterpret_cast<const iovec*>(second), third,
                                    as_int(fourth), fifth, call);
    case SYS_process_vm_readv:
    case SYS_process_vm_writev: return around_transfer(as_int(first), call);
    case SYS_mprotect: return around_mprotect(first, second, as_int(third), -1, call);
    case SYS_pkey_mprotect:
      return around_mprotect(first, second, as_int(third), as_int(fourth), call);
    case SYS_brk: return around_brk(first, call);
    case SYS_shmat: return around_shmat(as_int(first), second, as_int(third), call);
    case SYS_shmdt: return around_shmdt(first, call);
#ifdef SYS_fork
    case SYS_fork: return around_fork(0, call);
#endif
    case SYS_clone: return note_clone(first) ? call() : around_fork(first, call);
    case SYS_clone3: {
      // Programs probe for the call with a null pointer or a size of 0.
      if (first == 0 || second < CLONE_ARGS_SIZE_VER0) return call();
      const uint64_t flags = reinterpret_cast<const clone_args*>(first)->flags;
      return note_clone(flags) ? call() : around_fork(flags, call);
    }
    case SYS_userfaultfd: note_userfaultfd(); return call();
    default:
      prepare_for_call(number, first, second, third);
      return wait_in_syscall(number, {first, second, third, fourth, fifth, sixth});
  }
}

}  // namespace urnic::provider
