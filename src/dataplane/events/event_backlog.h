// The events that a program's pipe has no room for yet. Equal events are counted, so the memory
// that they take depends on how many objects have events, and not on how many events there are.
#pragma once

#include <list>
#include <map>
#include <span>

#include "abi/capacity.h"
#include "abi/commands.h"

namespace urnic::dataplane {

/// Not thread-safe. A run is one event, and how many times in a row it is to be delivered.
class EventBacklog {
 public:
  /// Up to this many runs, events keep their exact order. After that, an event takes the latest run
  /// of its equals to the back with it. The last occurrences of all events then still come in
  /// order, so the program ends up with the true state of a port that went down and up.
  static constexpr size_t kOrderedRuns = 4096;
  /// An event for each CQ that a device can have, and room for several on each QP.
  static constexpr size_t kMaxRuns = abi::kMaxCqs + size_t{4} * abi::kMaxQps;

  /// Returns false if the oldest run was dropped to stay within kMaxRuns.
  bool push(abi::Event event);
  /// Copies the first events, as many as fit, and returns the part of `room` that they fill.
  [[nodiscard]] std::span<abi::Event> peek(std::span<abi::Event> room) const;
  /// Requires that there are that many.
  void pop(size_t count);
  /// Removes the events of one object.
  void forget(abi::Handle object);

  [[nodiscard]] bool empty() const { return runs_.empty(); }
  [[nodiscard]] size_t runs() const { return runs_.size(); }

 private:
  struct Run {
    abi::Event event;
    uint64_t count;
  };
  using Key = std::pair<abi::Handle, uint32_t>;

  static Key key_of(abi::Event event) { return {event.object, event.type}; }
  void drop_first_run();

  std::list<Run> runs_;
  /// The runs of one event are in the same order here as in `runs_`.
  std::multimap<Key, std::list<Run>::iterator> index_;
};

}  // namespace urnic::dataplane
