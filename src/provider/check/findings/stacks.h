// The program's call stacks. Unwinding takes microseconds, and every post needs a stack, so each
// stack is unwound once. It is recognised later by the return addresses that it has in memory.
#pragma once

#include <deque>
#include <set>
#include <string>
#include <unordered_map>

#include "abi/findings.h"
#include "provider/bare/bare_memory.h"
#include "provider/check/checker_mutex.h"

namespace urnic::provider::check {

/// Equal stacks are one object, which lasts as long as the process.
struct Stack {
  uint32_t count = 0;
  std::array<abi::CodeAddress, abi::FindingStack::kMaxFrames> frames{};
};

/// Thread-safe.
class Stacks {
 public:
  Stacks();

  /// The caller's stack, without the shim's frames. The caller must not hold a CheckerMutex, since
  /// unwinding may wait for the dynamic linker.
  const Stack* capture();
  /// The modules are numbered from 0, which is the program.
  [[nodiscard]] uint32_t module_count();
  [[nodiscard]] std::string_view module_path(uint32_t number);

 private:
  struct ReturnSlot {
    const uintptr_t* place;
    uintptr_t value;
  };
  struct Unwinding;
  struct KnownWalk {
    const Stack* stack;
    std::pmr::vector<ReturnSlot> slots;
  };
  struct StackOrder {
    bool operator()(const Stack& first, const Stack& second) const;
  };

  const Stack* recognise(uintptr_t frame);
  const Stack* learn(uintptr_t frame);
  Stack locate(const Unwinding& unwinding);
  uint32_t number_of_module(const char* name);

  std::array<Range, 2> own_code_{};  ///< of the shim and of liburnic-heap.so
  CheckerMutex mutex_;
  BareHeap heap_;
  std::pmr::set<Stack, StackOrder> stacks_{heap_.resource()};
  std::pmr::deque<std::pmr::string> modules_{heap_.resource()};
  /// By the address of capture()'s frame, with the most recent first.
  std::pmr::unordered_map<uintptr_t, std::pmr::vector<KnownWalk>> walks_{heap_.resource()};
};

}  // namespace urnic::provider::check
