// A signal can wake a thread during a pause. One thread cannot block another's signals, so each
// handler is exchanged for one that waits for the pause to end and then calls it.
#pragma once

#include "provider/bare/range.h"

namespace urnic::provider {

/// Only the thread that holds the ThreadPause uses this.
struct SignalGate {
  /// Exchanges the handlers that are not exchanged yet.
  static void close();
  /// Whether no handler of the program's is installed.
  static bool is_closed();
  static void open();
  /// Whether the kernel may write a signal's frame to these pages, on an alternate stack.
  static bool may_write(Range pages);
};

/// Keeps track of a thread's alternate signal stack, over a call that may change it.
class SignalStackChange {
 public:
  SignalStackChange();
  SignalStackChange(const SignalStackChange&) = delete;
  SignalStackChange& operator=(const SignalStackChange&) = delete;
  ~SignalStackChange();

 private:
  Range before_;
};

}  // namespace urnic::provider
