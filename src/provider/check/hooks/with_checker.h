// How a hook that is not on the data path enters the checker.
#pragma once

#include "provider/check/checker.h"

namespace urnic::provider::check {

/// Runs `body` with the checker, locked, and the caller's stack, unless this process has no
/// checker.
template <typename Body>
void with_checker(const Body& body) {
  Checker* checker = Checker::find();
  if (checker == nullptr) return;
  const Stack* stack = checker->stacks.capture();
  const std::scoped_lock lock(checker->mutex);
  body(*checker, stack);
}

/// The same, for an object of a context that this process has attached.
template <typename Body>
void with_device(const ibv_context* context, const Body& body) {
  with_checker([&](Checker& checker, const Stack* stack) {
    const auto found = checker.devices.find(context);
    if (found != checker.devices.end()) body(checker, found->second, stack);
  });
}

inline HeldSends* held_sends() {
  Checker* checker = Checker::find();
  return checker != nullptr && checker->held_sends ? &*checker->held_sends : nullptr;
}

}  // namespace urnic::provider::check
