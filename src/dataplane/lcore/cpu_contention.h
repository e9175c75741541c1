// Whether an lcore has a core to spare. Where it has not, polling is worse than sleeping: a thread
// that spins waits out a rival's whole time slice, while one that is woken preempts it.
#pragma once

#include "abi/fd.h"
#include "transport/timeouts.h"

namespace urnic::dataplane {

class CpuContention {
 public:
  /// For the CPUs that the calling thread may use.
  CpuContention();

  /// Cheap enough for every pass: it looks at the machine only now and then.
  bool is_contended(transport::Time now);

 private:
  [[nodiscard]] bool has_too_many_runnable() const;

  abi::Fd loadavg_;
  unsigned cpus_;
  transport::Time next_look_{};
  int pressure_ = 0;
};

/// Asks the kernel for short time slices, which let the calling thread preempt others as it wakes.
void prefer_prompt_wakeups();

}  // namespace urnic::dataplane
