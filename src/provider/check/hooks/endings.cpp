#include "provider/check/hooks/endings.h"

#include <thread>

#include "provider/check/hooks/with_checker.h"
#include "provider/daemon/guards.h"

namespace urnic::provider::check {
namespace {

using namespace std::chrono_literals;

/// How long another thread has to acknowledge an event of an object that is being destroyed.
constexpr auto kWaitInDestroy = 3s;
/// The same as a context is closed or the process exits, which do not wait on hardware.
constexpr auto kWaitAtEnd = 200ms;

/// Reports the events that are still owed after `limit`, and returns whether there were none.
template <typename Scope>
bool close_events(const Scope& scope, std::chrono::milliseconds limit, const char* title) {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  bool is_owed = false;
  // Counting sleeps leaves out the time for which a debugger has stopped the process.
  for (auto waited = 0ms;; waited += 1ms) {
    with_checker([&](Checker& checker, const Stack* stack) {
      is_owed = checker.acknowledgements.is_any_owed(scope);
      if (is_owed && waited < limit) return;
      checker.acknowledgements.close(scope, {title, title != nullptr ? stack : nullptr});
    });
    if (!is_owed || waited >= limit) return !is_owed;
    std::this_thread::sleep_for(1ms);
  }
}

Range stack_of_this_thread() {
  pthread_attr_t attributes;
  void* start = nullptr;
  size_t length = 0;
  if (::pthread_getattr_np(::pthread_self(), &attributes) != 0) return {0, UINT64_MAX};
  ::pthread_attr_getstack(&attributes, &start, &length);
  ::pthread_attr_destroy(&attributes);
  return {reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(start) + length};
}

void finish_checking(int /*status*/, void* /*unused*/) {
  const Range dead_frames = stack_of_this_thread();
  with_checker([&](Checker& checker, const Stack* /*stack*/) {
    checker.ledgers.verify_outstanding(nullptr, {}, dead_frames);
  });
  if (HeldSends* held = held_sends()) held->stop_thread();
  close_events(static_cast<const ibv_context*>(nullptr), kWaitAtEnd, nullptr);
}

/// A handler that is added now runs after the destructors of all the other libraries too.
[[gnu::destructor]] void finish_checking_last() {
  if (Checker::find() != nullptr && !CheckerMutex::is_held_here())
    ::on_exit(finish_checking, nullptr);
}

}  // namespace

bool close_events_of_object(const uint32_t& acknowledged) {
  return close_events(acknowledged, kWaitInDestroy, "it was destroyed");
}

void close_events_of_context(const ibv_context& context) {
  close_events(&context, kWaitAtEnd, "the context was closed");
}

}  // namespace urnic::provider::check
