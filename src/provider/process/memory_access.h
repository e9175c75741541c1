// What the daemon needs in order to copy to and from this process: a guard page, Yama's permission
// to use the pid, and a descriptor of the process's memory. dataplane/memory/client_memory.h says
// how the daemon uses them.
#pragma once

#include <optional>

#include "provider/daemon/connection.h"
#include "provider/daemon/fork.h"

namespace urnic::provider {

/// A word at an address that no other program has mapped: not the one that follows an exec, nor a
/// forked child.
class GuardPage : ForkGeneration {
 public:
  /// `value` must be random, as it decides the address.
  explicit GuardPage(uint64_t value);
  GuardPage(const GuardPage&) = delete;
  GuardPage& operator=(const GuardPage&) = delete;
  ~GuardPage();

  /// `file_error` is the errno from opening /proc/self/mem, or 0.
  [[nodiscard]] abi::MemoryProbe probe(int file_error) const;

 private:
  uint64_t value_;
  uint64_t* page_ = nullptr;  ///< null if those addresses are taken, as under ThreadSanitizer
};

/// What the shim sends with abi::Open.
struct MemoryOffer {
  abi::Fd file;  ///< the process's /proc/self/mem, or empty
  abi::MemoryProbe probe;
};

/// Sets `guard`, which must last for as long as the connection.
MemoryOffer offer_memory(Connection& connection, std::optional<GuardPage>& guard);

/// Opens /proc/self/mem for later, as the process may be about to lose the right to.
void keep_own_memory();

/// The program is about to pass this to PR_SET_PTRACER.
void note_chosen_tracer(unsigned long tracer);

/// Called in a new process, which has no chosen tracer and must not be able to write to its parent.
void forget_parents_memory();

}  // namespace urnic::provider
