// What the shim asks of the daemon for a program that has restricted itself.
#pragma once

#include <sys/auxv.h>
#include <unistd.h>

#include <bit>

#include "abi/commands.h"

namespace urnic::abi {

/// Where a guard with this random value goes: on a page between 33/64 and 39/64 of the address
/// space. On x86-64, those are 3 billion pages from 0x4200'0000'0000. Linux puts programs, heaps
/// and mappings elsewhere, and the sanitizers keep their writable shadows elsewhere too.
inline uint64_t guard_address(uint64_t value) {
  // The program's name is at the top of the first stack.
  const uint64_t part = std::bit_ceil(::getauxval(AT_EXECFN)) / 64;
  const uint64_t page_bytes = ::getpagesize();
  return 33 * part + value % (6 * part / page_bytes) * page_bytes;
}

/// Comes before Open, from a process that cannot open its own /proc/self/mem. The daemon opens that
/// file if it may, and uses it only if Open's probe is then the guard with the reply's value.
struct FindMemory {
  static constexpr Op kOp = Op::kFindMemory;
  struct Reply {
    uint64_t guard_value;
  };
};

/// The only byte that is sent on a standby connection, which the shim makes before the program can
/// lose sight of the socket's file. Each that passes one end of a new socket pair asks the daemon
/// to serve that end as a connection. Nothing is sent back, so forked processes can share one.
inline constexpr uint8_t kStandbyMarker = 0xfd;

/// Passes an empty memfd, which the program's RLIMIT_FSIZE does not let it grow. It needs no open
/// device.
struct GrowFile {
  static constexpr Op kOp = Op::kGrowFile;
  using Reply = Done;
  uint64_t size;
};

}  // namespace urnic::abi
