#include "dataplane/memory/guarded_memory.h"

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstring>

#include "transport/memory/dma.h"

namespace urnic::dataplane {
namespace {

/// Where this thread goes on after a bus error. Null unless it is making a guarded copy.
thread_local sigjmp_buf* volatile recovery_point = nullptr;
struct sigaction earlier_bus_action{};

void handle_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && recovery_point != nullptr) siglongjmp(*recovery_point, 1);
  ::sigaction(signal, &earlier_bus_action, nullptr);
  // A fault happens again when the handler returns, but a signal that was sent does not.
  if (!is_fault) ::raise(signal);
}

class GuardedMemory final : public transport::AddressSpace {
 public:
  GuardedMemory() {
    struct sigaction action{};
    action.sa_sigaction = handle_bus_error;
    // The signal is left unblocked, so that a copy needs no system call to save the mask.
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    ::sigaction(SIGBUS, &action, &earlier_bus_action);
  }

  size_t copy(transport::Direction direction, std::span<const iovec> local,
              std::span<const iovec> program) override {
    volatile size_t copied = 0;
    sigjmp_buf point;
    if (sigsetjmp(point, 0) == 0) {
      recovery_point = &point;
      std::atomic_signal_fence(std::memory_order_seq_cst);
      copy_ranges(direction, local.data(), program, copied);
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    recovery_point = nullptr;
    return copied;
  }

 private:
  /// Each of the program's ranges is made up of whole local ranges. It is not inlined, so that its
  /// variables are not in the frame that a bus error returns to.
  [[gnu::noinline]] static void copy_ranges(transport::Direction direction, const iovec* local,
                                            std::span<const iovec> program,
                                            volatile size_t& copied) {
    for (const iovec& range : program) {
      auto* next = static_cast<uint8_t*>(range.iov_base);
      for (const uint8_t* end = next + range.iov_len; next != end; next += local++->iov_len) {
        if (direction == transport::Direction::kToProgram) {
          transport::store_in_order(next, static_cast<uint8_t*>(local->iov_base), local->iov_len);
        } else {
          std::memcpy(local->iov_base, next, local->iov_len);
        }
        std::atomic_signal_fence(std::memory_order_seq_cst);
        copied = copied + local->iov_len;
      }
    }
  }
};

}  // namespace

transport::AddressSpace& guarded_memory() {
  static GuardedMemory memory;
  return memory;
}

}  // namespace urnic::dataplane
