#include "provider/threads/signal_gate.h"

#include <csignal>

#include "provider/bare/bare_call.h"
#include "provider/threads/wait.h"

namespace urnic::provider {
namespace {

using SignalHandler = void (*)(int, siginfo_t*, void*);

/// The kernel's own structure. The C library's sigaction() refuses the signals that it uses itself,
/// and sanitizers intercept it.
struct SignalAction {
  bool operator==(const SignalAction&) const = default;
  [[nodiscard]] bool is_caught() const {
    return reinterpret_cast<uintptr_t>(handler) > reinterpret_cast<uintptr_t>(SIG_IGN);
  }

  SignalHandler handler;
  uint64_t flags;
  void* restorer;
  uint64_t mask;
};

constexpr int kLastSignal = 64;

/// An entry outlasts the pause, for a signal that is already on its way to the exchanged handler.
std::array<std::atomic<SignalHandler>, kLastSignal + 1> program_handlers;
std::array<bool, kLastSignal + 1> is_exchanged;
bool uses_signal_stacks = false;

/// An entry is free if it starts at zero. A thread that ends with its stack set leaves its entry.
struct SignalStack {
  std::atomic<uintptr_t> start;
  std::atomic<uintptr_t> end;
};
std::array<SignalStack, 1024> signal_stacks;
std::atomic<bool> has_unlisted_signal_stack;

void handle_after_pause(int signal, siginfo_t* information, void* context) {
  const SignalHandler handler = program_handlers[signal].load(std::memory_order_relaxed);
  PauseGate::pass();
  handler(signal, information, context);
}

/// Returns the action that the signal had.
SignalAction exchange_action(int signal, const SignalAction* action) {
  SignalAction old{};
  bare_call(SYS_rt_sigaction, signal, action, &old, sizeof(old.mask));
  return old;
}

SignalAction action_of(int signal) { return exchange_action(signal, nullptr); }

/// The action may just have changed, by SA_RESETHAND or from within a handler. That change stands.
void replace_handler(int signal, const SignalAction& expected, SignalHandler handler) {
  SignalAction action = expected;
  action.handler = handler;
  const SignalAction found = exchange_action(signal, &action);
  if (found != expected) exchange_action(signal, &found);
}

Range current_signal_stack() {
  stack_t stack{};
  bare_call(SYS_sigaltstack, nullptr, &stack);
  return bytes_at(stack.ss_sp, stack.ss_size);
}

}  // namespace

void SignalGate::close() {
  for (int signal = 1; signal <= kLastSignal; ++signal) {
    const SignalAction action = action_of(signal);
    if (!action.is_caught()) continue;
    is_exchanged[signal] = true;
    uses_signal_stacks |= (action.flags & SA_ONSTACK) != 0;
    if (action.handler == handle_after_pause) continue;
    program_handlers[signal] = action.handler;
    replace_handler(signal, action, handle_after_pause);
  }
}

bool SignalGate::is_closed() {
  for (int signal = 1; signal <= kLastSignal; ++signal) {
    const SignalAction action = action_of(signal);
    if (action.is_caught() && action.handler != handle_after_pause) return false;
  }
  return true;
}

void SignalGate::open() {
  for (int signal = 1; signal <= kLastSignal; ++signal) {
    if (!is_exchanged[signal]) continue;
    is_exchanged[signal] = false;
    const SignalAction action = action_of(signal);
    if (action.handler == handle_after_pause)
      replace_handler(signal, action, program_handlers[signal]);
  }
  uses_signal_stacks = false;
}

bool SignalGate::may_write(Range pages) {
  if (!uses_signal_stacks) return false;
  return has_unlisted_signal_stack ||
         std::ranges::any_of(signal_stacks, [&](const SignalStack& stack) {
           return stack.start != 0 && pages.overlaps({stack.start, stack.end});
         });
}

SignalStackChange::SignalStackChange() : before_(current_signal_stack()) {}

SignalStackChange::~SignalStackChange() {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const Range after = current_signal_stack();
  if (after.start == before_.start && after.end == before_.end) return;
  if (!before_.is_empty()) {
    for (SignalStack& stack : signal_stacks) {
      uintptr_t start = before_.start;
      if (stack.end.load(kRelaxed) == before_.end &&
          stack.start.compare_exchange_strong(start, 0, kRelaxed))
        break;
    }
  }
  if (after.is_empty()) return;
  for (SignalStack& stack : signal_stacks) {
    uintptr_t unused = 0;
    if (!stack.start.compare_exchange_strong(unused, after.start, kRelaxed)) continue;
    stack.end.store(after.end, kRelaxed);
    return;
  }
  has_unlisted_signal_stack.store(true, kRelaxed);
}

}  // namespace urnic::provider
