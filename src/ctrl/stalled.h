// Commands that must wait for something slow do so without the control lock, and then start again.
#pragma once

#include <chrono>
#include <thread>

#include "dataplane/control/control_thread.h"

namespace urnic::ctrl {

/// Thrown by a command that has changed nothing yet, if its objects are in the middle of a copy
/// that waits for a page, or its device is loading rules.
struct Stalled {};

inline constexpr std::chrono::milliseconds kStallRetry{1};

/// Runs `function` under the control lock, as often as it takes to get past Stalled.
template <typename Function>
auto call_past_stalls(dataplane::ControlThread& control, const Function& function) {
  for (;; std::this_thread::sleep_for(kStallRetry)) {
    try {
      return control.call(function);
    } catch (const Stalled&) {
      continue;
    }
  }
}

}  // namespace urnic::ctrl
