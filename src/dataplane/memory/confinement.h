// The checks that keep a program from reaching, through the daemon, what it could not reach itself.
#pragma once

#include <sys/socket.h>

#include "abi/fd.h"

namespace urnic::dataplane {

/// Whether the peer could itself trace every process that the daemon can. Only then is it safe to
/// go by its pid, which may come to name another process, or one that has run a setuid program.
bool is_as_free_as_daemon(const ucred& peer);

/// Whether the file is some process's /proc/PID/mem. Any other might block an lcore, or do
/// something for the daemon that it would refuse to the program.
bool is_memory_file(const abi::Fd& file);

/// The memory of a process that cannot open its own. By now the pid may name another process, or
/// one that has run a setuid program, so the client must show that it controls the address space
/// that was opened: it must map a page at an address that is drawn afterwards, and store a value
/// there.
class MemoryChallenge {
 public:
  explicit MemoryChallenge(pid_t pid);

  [[nodiscard]] uint64_t guard_value() const { return guard_value_; }
  /// The file, or an empty one unless the client has met the challenge.
  abi::Fd take_file();

 private:
  abi::Fd file_;
  uint64_t guard_value_ = 0;
};

}  // namespace urnic::dataplane
