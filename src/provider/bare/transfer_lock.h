// Keeps other processes' process_vm_readv and process_vm_writev away from pages that are moving.
// MPI's ranks reach each other's buffers that way, and all of them have the shim. The lock is an
// flock on the target's folder in /proc. Nothing here allocates or changes errno.
#pragma once

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <charconv>
#include <ctime>
#include <string_view>

#include "provider/bare/bare_call.h"

namespace urnic::provider {

class TransferLock {
 public:
  /// Locks for a transfer to or from `process`. It gives up after a second, as that process may be
  /// stopped in a debugger.
  explicit TransferLock(int process) {
    std::array<char, 32> path{"/proc/"};
    std::to_chars(&path[std::string_view(path.data()).size()], &path.back(), process);
    take(path.data(), LOCK_SH, 10'000);
  }
  /// Locks for a move of this process's pages. It gives up after a few milliseconds.
  TransferLock() { take("/proc/self", LOCK_EX, 20); }
  TransferLock(const TransferLock&) = delete;
  TransferLock& operator=(const TransferLock&) = delete;
  ~TransferLock() {
    if (fd_ < 0) return;
    // A forked child may have a copy of the descriptor.
    bare_call(SYS_flock, fd_, LOCK_UN);
    bare_call(SYS_close, fd_);
  }

  [[nodiscard]] bool is_held() const { return is_held_; }

 private:
  void take(const char* folder, int kind, int attempts) {
    constexpr timespec kPause{.tv_nsec = 50'000};
    fd_ = bare_call(SYS_openat, AT_FDCWD, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    long result = bare_call(SYS_flock, fd_, kind | LOCK_NB);
    for (; result == -EWOULDBLOCK && attempts > 0; --attempts) {
      bare_call(SYS_nanosleep, &kPause, nullptr);
      result = bare_call(SYS_flock, fd_, kind | LOCK_NB);
    }
    is_held_ = result == 0;
  }

  long fd_ = -1;
  bool is_held_ = false;
};

}  // namespace urnic::provider
