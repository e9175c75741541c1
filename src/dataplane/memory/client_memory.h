// How the daemon copies to and from addresses in a program.
//
// A pid is the fast way, but it names whichever program the process runs now, or a later process.
// So each call starts with the guard, a word on a page that only the right program has mapped. The
// kernel looks up the address space once for a call, and stops at the first range that fails.
//
// A descriptor of /proc/self/mem is slower. It is tied to one address space, and needs no
// permission once it is open, so it takes over whenever the pid fails.
#pragma once

#include <sys/socket.h>

#include <memory>

#include "abi/commands.h"
#include "abi/fd.h"
#include "transport/memory/dma.h"

namespace urnic::dataplane {

/// One program's memory, as each kind of region sees it.
struct ClientMemory {
  /// Ignores the protection of private pages, as a NIC does once it has pinned them.
  std::shared_ptr<transport::AddressSpace> ordinary;
  /// Obeys protection, for as long as the pid works.
  std::shared_ptr<transport::AddressSpace> on_demand;
};

/// `proc_mem` is the descriptor that came with the command, or empty. Throws abi::Error if neither
/// it nor the pid reaches the command's probe.
ClientMemory attach_memory(const ucred& peer, abi::Fd proc_mem, const abi::MemoryProbe& probe);

}  // namespace urnic::dataplane
