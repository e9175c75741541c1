#include "dataplane/events/event_backlog.h"

#include <algorithm>

namespace urnic::dataplane {

bool EventBacklog::push(abi::Event event) {
  const Key key = key_of(event);
  const auto after = index_.upper_bound(key);
  if (after != index_.begin() && std::prev(after)->first == key) {
    const auto latest = std::prev(after)->second;
    if (std::next(latest) == runs_.end() || runs_.size() >= kOrderedRuns) {
      ++latest->count;
      runs_.splice(runs_.end(), runs_, latest);
      return true;
    }
  }
  index_.emplace_hint(after, key, runs_.insert(runs_.end(), {event, 1}));
  if (runs_.size() <= kMaxRuns) return true;
  drop_first_run();
  return false;
}

std::span<abi::Event> EventBacklog::peek(std::span<abi::Event> room) const {
  size_t filled = 0;
  for (auto run = runs_.begin(); run != runs_.end() && filled < room.size(); ++run) {
    const size_t count = std::min<uint64_t>(run->count, room.size() - filled);
    std::ranges::fill(room.subspan(filled, count), run->event);
    filled += count;
  }
  return room.first(filled);
}

void EventBacklog::pop(size_t count) {
  while (count != 0) {
    Run& first = runs_.front();
    const size_t taken = std::min<uint64_t>(first.count, count);
    count -= taken;
    first.count -= taken;
    if (first.count == 0) drop_first_run();
  }
}

void EventBacklog::forget(abi::Handle object) {
  auto entry = index_.lower_bound({object, 0});
  while (entry != index_.end() && entry->first.first == object) {
    runs_.erase(entry->second);
    entry = index_.erase(entry);
  }
}

void EventBacklog::drop_first_run() {
  index_.erase(index_.lower_bound(key_of(runs_.front().event)));
  runs_.pop_front();
}

}  // namespace urnic::dataplane
