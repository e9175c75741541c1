// The thread that waits for room in full pipes, so that no lcore has to. It sleeps while no pipe is
// full. The process has one, which lasts until the process ends.
#pragma once

#include <functional>
#include <mutex>
#include <unordered_map>

#include "abi/fd.h"

namespace urnic::dataplane {

class PipeWatcher {
 public:
  /// The first call starts the thread, which inherits the caller's CPUs and blocked signals.
  static PipeWatcher& instance();

  /// `on_room` runs on the watcher's thread, and may also run when nobody asked. Throws abi::Error.
  void add(const abi::Fd& pipe, std::function<void()> on_room);
  /// Once this returns, the pipe's `on_room` is not running and will not run again.
  void remove(const abi::Fd& pipe);
  /// Asks for one call of `on_room`, when the pipe has room or has lost its reader. It takes no
  /// lock, so `on_room` may call it.
  void await_room(const abi::Fd& pipe) const;

 private:
  PipeWatcher();
  [[noreturn]] void run();

  abi::Fd epoll_;
  std::mutex mutex_;
  std::unordered_map<int, std::function<void()>> on_room_;  ///< by descriptor
};

}  // namespace urnic::dataplane
