// Turns the handles in the daemon's events back into objects. An event whose object has gone is
// skipped, and destroying an object waits until its delivered events have been acknowledged.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <variant>
#include <vector>

#include "abi/commands.h"

namespace urnic::provider {

class Context;

/// As handle_in(), for an object whose public structure has no handle.
abi::Handle handle_of(const Context& context, const ibv_comp_channel* channel);

class EventRouter {
 public:
  using Object = std::variant<ibv_cq*, ibv_qp*, ibv_srq*, ibv_wq*>;

  void add(abi::Handle handle, Object object);
  /// Withdraws the object's unread events. It blocks as the verbs for destroying are documented to.
  /// False if the checker has given up waiting. The object's memory must then be kept, in case an
  /// acknowledgement still comes.
  [[nodiscard]] bool remove(abi::Handle handle);

  /// False if the event's object has gone.
  bool can_deliver(const abi::Event& event);
  /// Null if the queue has gone.
  ibv_cq* deliver_completion_event(abi::Handle handle);
  /// Once the daemon has gone: an armed queue of the channel that has entries, or null.
  ibv_cq* deliver_flush_event(const ibv_comp_channel* channel);
  /// False if the object has gone.
  bool deliver(const abi::Event& event, ibv_async_event& result);
  /// True only the first time.
  bool announce_daemon_gone() { return !announced_gone_.exchange(true); }

 private:
  struct Target {
    Object object;
    uint32_t completion_events = 0;
    uint32_t async_events = 0;
  };

  std::mutex mutex_;
  std::unordered_map<abi::Handle, Target> targets_;
  /// The CQs that the last search found and has not yet delivered, so that one search serves many
  /// events.
  std::unordered_map<const ibv_comp_channel*, std::vector<abi::Handle>> flush_events_;
  std::atomic<bool> announced_gone_ = false;
};

}  // namespace urnic::provider
