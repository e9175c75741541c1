// A thread's side of a ThreadPause. A hook of a call that waits leaves a record on its stack, where
// the pausing thread finds it, and does not return while a pause is on.
//
// The record has no destructor, since unwinding a frame that has one can end the process if the
// thread is cancelled asynchronously. So cancellation and longjmp leave stale records behind, and
// the reader must not trust one by itself.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "provider/bare/range.h"

namespace urnic::provider {

/// The family of system calls in which a function sleeps.
enum class WaitKind : uint8_t {
  kNone,
  kAccept,
  kChild,
  kEpoll,
  kFutex,
  kPoll,
  kRead,
  kReceive,
  kSelect,
  kSignal,
  kSleep,
};

WaitKind wait_kind_of(long system_call);

/// All that the kernel or the C library may touch before the call returns, but for the thread's own
/// stack and control block.
using WaitMemory = std::array<Range, 4>;

inline Range bytes_at(const volatile void* start, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  return {address, address == 0 ? 0 : address + std::min(size, UINTPTR_MAX - address)};
}

template <typename Object>
Range object_at(const Object* object) {
  return bytes_at(object, sizeof(Object));
}

/// A set of descriptors, as select() takes it.
inline Range descriptor_set_at(const void* set, int count) {
  return bytes_at(set, (static_cast<size_t>(std::max(count, 0)) + 63) / 64 * sizeof(uint64_t));
}

struct WaitRecord {
  static constexpr uintptr_t kSeal = 0x9d3c'51a7'e26b'f084;

  /// The record's own address XOR kSeal, while the thread waits.
  uintptr_t seal;
  /// Where the hook's return address is, and its value.
  const uintptr_t* return_slot;
  uintptr_t return_address;
  /// The function that the hook called.
  const void* callee;
  void* thread_pointer;
  /// PauseGate::epoch when the wait began.
  uint32_t epoch;
  WaitKind kind;
  WaitMemory memory;
};

/// Where threads stay until a pause ends.
struct PauseGate {
  static void close();
  static void open();
  static void pass() {
    if (closer.load(std::memory_order_relaxed) != 0) wait_until_open();
    // Orders the thread's accesses after the moves of a pause, and pairs with the store in open().
    // An acquiring load would hide a program's races from TSan, which ignores a fence.
    std::atomic_thread_fence(std::memory_order_acquire);
  }
  static void wait_until_open();

  /// A futex that holds the id of the process that closed the gate, or zero. A child that was
  /// forked meanwhile has nobody to open the gate, and ignores it.
  static inline std::atomic<uint32_t> closer;
  /// Distinguishes the waits that began before some moment from later waits.
  static inline std::atomic<uint32_t> epoch;
};

/// Calls a function that may sleep. The caller must hold no lock that a pausing thread takes.
template <typename Function, typename... Arguments>
[[gnu::always_inline]] inline auto wait_in(WaitKind kind, const WaitMemory& memory,
                                           Function* function, Arguments... arguments) {
  // Field by field, since clearing or copying the whole takes longer than the rest of the hook.
  WaitRecord record;
  record.return_slot = static_cast<uintptr_t*>(__builtin_frame_address(0)) + 1;
  record.return_address = *record.return_slot;
  record.callee = reinterpret_cast<const void*>(function);
  record.thread_pointer = __builtin_thread_pointer();
  record.epoch = PauseGate::epoch.load(std::memory_order_relaxed);
  record.kind = kind;
#pragma GCC unroll 4
  for (size_t i = 0; i < std::tuple_size_v<WaitMemory>; ++i)
    record.memory[i] = {memory[i].start, memory[i].end};
  record.seal = reinterpret_cast<uintptr_t>(&record) ^ WaitRecord::kSeal;
  // Another thread reads the record, which the compiler cannot know.
  __asm__ volatile("" : : "r"(&record) : "memory");
  const auto result = function(arguments...);
  PauseGate::pass();
  record.seal = 0;
  __asm__ volatile("" : : "r"(&record) : "memory");
  return result;
}

/// Does what the C library's syscall() does, without entering it.
long plain_syscall(long number, long first, long second, long third, long fourth, long fifth,
                   long sixth);

/// For the hook of syscall(): makes any call, as a wait if it is a futex wait or ppoll.
long wait_in_syscall(long number, const std::array<long, 6>& arguments);

}  // namespace urnic::provider
