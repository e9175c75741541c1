// Whether an lcore has a core to spare, and if not, how it and the programs should wait. A thread
// that spins waits out a rival's whole time slice. One that yields loses nothing to rivals that
// yield too, and one that sleeps preempts any rival as it is woken.
#pragma once

#include "abi/doorbell.h"
#include "abi/fd.h"
#include "abi/yield_ban.h"
#include "transport/timeouts.h"

namespace urnic::dataplane {

class CpuContention {
 public:
  /// For the CPUs that the calling thread may use.
  CpuContention();

  /// Cheap enough for every pass: it looks at the machine only now and then.
  abi::Contention judge(transport::Time now);
  /// Gives the core to another thread, and learns from how long that thread keeps it.
  void yield();

 private:
  [[nodiscard]] bool has_too_many_runnable() const;

  abi::Fd loadavg_;
  unsigned cpus_;
  transport::Time next_look_{};
  int pressure_ = 0;
  abi::YieldBan yield_ban_;
};

/// Asks the kernel for short time slices, which let the calling thread preempt others as it wakes.
void prefer_prompt_wakeups();

}  // namespace urnic::dataplane
