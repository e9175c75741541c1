// The checker of `urnic run --check`: all that it keeps for one process.
//
// It is a layer above the verbs. They tell it of objects through a VerbsObserver, and it replaces
// the functions that post and poll. A call first captures its stack, and then takes the lock, after
// any lock of a queue. From the bottom up, its folders hold:
//
//   findings  stacks, and the socket to the `urnic` that prints the reports
//   memory    regions, what the program has freed of them, and the memory of shadows
//   requests  outstanding requests, their buffers and the buffers' contents
//   queues    each queue's ledger of its requests
//   timing    what --check=timing holds back and reorders
//   hooks     the ways in from the verbs and from the allocator
#pragma once

#include "provider/check/memory/quarantine.h"
#include "provider/check/queues/acknowledgements.h"
#include "provider/check/queues/ledgers.h"
#include "provider/check/timing/completion_order.h"
#include "provider/check/timing/held_sends.h"

namespace urnic::provider::check {

struct Settings {
  const char* socket_path = nullptr;
  std::optional<uint32_t> timing_seed;
  bool marks_send_buffers = false;
};

/// It is never destroyed. A forked child makes its own, since its parent's may be locked.
struct Checker : private ForkGeneration {
  /// Throws abi::Error.
  explicit Checker(const Settings& settings);

  /// Null until this process has started one.
  static Checker* find() {
    Checker* checker = current.load(std::memory_order_acquire);
    return checker != nullptr && !checker->is_inherited() ? checker : nullptr;
  }
  /// Throws abi::Error.
  static Checker& start(const Settings& settings);

  /// Frees the blocks that have left the quarantine. The caller must not hold the lock.
  void free_released_blocks();

  const Settings settings;
  Stacks stacks;
  std::optional<HeldSends> held_sends;  ///< only under --check=timing

  CheckerMutex mutex;  ///< for all that follows
  BareHeap heap;
  Findings findings{settings.socket_path, stacks, heap.resource()};
  std::pmr::unordered_map<const ibv_context*, Device> devices{heap.resource()};
  RegionTable regions{findings, heap.resource()};
  Quarantine quarantine{regions, heap.resource()};
  Contents contents{findings, settings.marks_send_buffers};
  BufferTable buffers{findings, regions, contents};
  Services services{findings, regions, buffers, heap.resource(), settings.timing_seed.has_value()};
  Ledgers ledgers{services};
  Acknowledgements acknowledgements{findings, heap.resource()};
  /// Only under --check=timing.
  std::pmr::unordered_map<const Cq*, CompletionOrder> completion_orders{heap.resource()};
  std::mt19937 seeds_of_cqs{settings.timing_seed.value_or(0)};

 private:
  static inline constinit std::atomic<Checker*> current = nullptr;
  const Checker* inherited_ = nullptr;  ///< keeps a leak checker from finding the parent's
};

}  // namespace urnic::provider::check
