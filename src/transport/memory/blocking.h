// How the transport tells its driver that a call may wait for a program, as a copy does when a page
// is slow to fault. Meanwhile the driver may suspend the engine's burst, and drive the engine from
// another thread.
#pragma once

namespace urnic::transport {

class BlockingWatch {
 public:
  virtual ~BlockingWatch() = default;
  virtual void enter() = 0;
  /// Returns once the engine is this thread's again, with the burst resumed.
  virtual void leave() = 0;
};

/// While this lives, its thread may touch nothing of the engine's.
class MayBlock {
 public:
  /// `watch` may be null.
  explicit MayBlock(BlockingWatch* watch) : watch_(watch) {
    if (watch_ != nullptr) watch_->enter();
  }
  MayBlock(const MayBlock&) = delete;
  MayBlock& operator=(const MayBlock&) = delete;
  ~MayBlock() {
    if (watch_ != nullptr) watch_->leave();
  }

 private:
  BlockingWatch* watch_;
};

}  // namespace urnic::transport
