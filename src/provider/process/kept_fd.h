// A descriptor that the shim opens while the program still may, in case it is needed later.
#pragma once

#include <fcntl.h>

#include <atomic>

#include "provider/bare/bare_call.h"
#include "provider/daemon/fork.h"

namespace urnic::provider {

/// It takes no lock and does not allocate, as its users may run in a signal handler or just after a
/// fork. If the program closes the descriptor, whatever then has the number is left alone.
class KeptFd {
 public:
  /// Negative if there is none.
  [[nodiscard]] int get() const {
    const int fd = fd_;
    return fd >= 0 && identity_of(fd) == identity_ ? fd : -1;
  }

  /// Unless a descriptor is kept already, keeps the one that `open` returns, which is negative on
  /// failure.
  template <typename Open>
  void keep(const Open& open) {
    if (is_opening_.exchange(true)) return;
    if (get() < 0) {
      fd_ = -1;
      const int fd = out_of_the_way(static_cast<int>(open()));
      if (fd >= 0) identity_ = identity_of(fd);
      fd_ = fd;
    }
    is_opening_ = false;
  }

  /// Safe only while the process has one thread.
  void close() {
    if (const int fd = get(); fd >= 0) bare_call(SYS_close, fd);
    fd_ = -1;
    is_opening_ = false;
  }

 private:
  /// The program may rely on getting the lowest numbers. A number past 63 would make the kernel
  /// grow its descriptor table.
  static int out_of_the_way(int fd) {
    constexpr int kFirstNumber = 56;
    const long copy = fd < 0 ? fd : bare_call(SYS_fcntl, fd, F_DUPFD_CLOEXEC, kFirstNumber);
    if (copy < 0) return fd;
    bare_call(SYS_close, fd);
    return static_cast<int>(copy);
  }

  std::atomic<int> fd_ = -1;
  std::atomic<bool> is_opening_ = false;
  FileIdentity identity_{};
};

}  // namespace urnic::provider
