// The descriptor of a completion channel, or of a context's asynchronous events. Behind it is a
// pipe to which the daemon writes an abi::Event for each.
#pragma once

#include <functional>

#include "abi/fd.h"
#include "provider/daemon/fork.h"
#include "provider/events/event_router.h"
#include "provider/files/emulated_file.h"

namespace urnic::provider {

class EventFile final : public EmulatedFile, private ForkGeneration {
 public:
  enum class Kind { kCompletions, kAsynchronous };

  EventFile(Kind kind, std::shared_ptr<EventRouter> router)
      : kind_(kind), router_(std::move(router)) {}

  // These block unless the program has made `fd` non-blocking. They return 0 or an errno.
  int take_completion_event(int fd, ibv_cq*& cq);
  int take_asynchronous_event(int fd, ibv_async_event& event);

  /// Gives one event as the kernel's file would.
  size_t read(int fd, std::span<uint8_t> bytes) override;
  void correct(struct stat& status) const override;

  /// False once the program has closed `fd`, or given its number to another file.
  [[nodiscard]] bool is_behind(int fd) const;
  /// Closes `fd` if it still leads to this file.
  void close(int fd) const;

  /// Call this when an object has been destroyed. If `fd` leads to an event file, that stops being
  /// readable on account of the object's unread events.
  static void withdraw_events(int fd);

 private:
  class Reading;

  /// Reads until `deliver` accepts an event.
  int take(int fd, const std::function<bool(const abi::Event&)>& deliver);
  void drop_withdrawn_events(int fd);

  Kind kind_;
  std::shared_ptr<EventRouter> router_;
  std::mutex mutex_;
  unsigned readers_ = 0;
  bool may_hold_withdrawn_events_ = false;
};

}  // namespace urnic::provider
