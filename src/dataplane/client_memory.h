// How the daemon reaches a program's memory.
#pragma once

#include <sys/socket.h>

#include <memory>

#include "abi/fd.h"
#include "transport/dma.h"

namespace urnic::dataplane {

/// A word that the program says is in its memory, to try the access on.
struct Probe {
  uint64_t address;
  uint64_t value;
};

/// Uses process_vm_readv and process_vm_writev for a program of the daemon's own user, where the
/// kernel allows them, and otherwise the /proc/self/mem descriptor that the program passed. Throws
/// abi::Error if neither reaches the probe.
std::shared_ptr<transport::AddressSpace> attach_memory(const ucred& peer, abi::Fd proc_mem,
                                                       Probe probe);

}  // namespace urnic::dataplane
