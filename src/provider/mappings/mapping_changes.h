// What the shim does around the program's own changes to its mappings. Each function runs `call`,
// which makes the real system call, and returns what the program would get without the shim: -1
// with errno, or a result. A change far from registered memory takes no lock.
#pragma once

#include <sys/uio.h>

#include <cstdint>

namespace urnic::provider {

/// Refers to a function without owning it.
class RealCall {
 public:
  template <typename Function>
  RealCall(const Function& function)  // NOLINT(google-explicit-constructor): it stands in for one
      : function_(&function), call_([](const void* erased) -> long {
          // NOLINTNEXTLINE(google-readability-casting): the result is a pointer or an integer.
          return (long)(*static_cast<const Function*>(erased))();
        }) {}

  long operator()() const { return call_(function_); }

 private:
  const void* function_;
  long (*call_)(const void*);
};

long around_munmap(uint64_t address, uint64_t length, RealCall call);
long around_mmap(uint64_t address, uint64_t length, int flags, RealCall call);
long around_madvise(uint64_t address, uint64_t length, int advice, RealCall call);
long around_process_madvise(int process, const iovec* ranges, size_t count, int advice,
                            unsigned flags, RealCall call);
/// `key` is -1 for none.
long around_mprotect(uint64_t address, uint64_t length, int protection, int key, RealCall call);
long around_brk(uint64_t new_break, RealCall call);
long around_sbrk(long increment, RealCall call);
long around_shmat(int id, uint64_t address, int flags, RealCall call);
long around_shmdt(uint64_t address, RealCall call);

struct Remapping {
  uint64_t address;
  uint64_t length;
  uint64_t new_length;
  int flags;
  uint64_t new_address;
};
long around_mremap(const Remapping& request, RealCall call);

}  // namespace urnic::provider
