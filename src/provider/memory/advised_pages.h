// The addresses that have advice or a protection key which a move would lose. Only /proc/self/smaps
// shows those, and reading it walks every page table, so the hooks keep this list instead.
#pragma once

#include "provider/bare/bare_memory.h"
#include "provider/memory/watched.h"

namespace urnic::provider {

class AdvisedPages {
 public:
  void add(Range pages) {
    if (pages.is_empty()) return;
    remove(pages);
    insert(pages);
  }

  void remove(Range pages) {
    for (const Range& advised : overlapping(pages)) {
      // The remainders are inserted first, so that no other thread finds them unwatched.
      starts_.erase(advised.end);
      if (advised.start < pages.start) insert({advised.start, pages.start});
      if (pages.end < advised.end) insert({pages.end, advised.end});
      watched_addresses.remove(advised);
    }
  }

  /// The advised ranges that overlap `pages`, unclipped and in order.
  [[nodiscard]] BareVector<Range> overlapping(Range pages) const {
    BareVector<Range> found;
    if (pages.is_empty()) return found;
    for (auto next = starts_.upper_bound(pages.start);
         next != starts_.end() && next->second < pages.end; ++next) {
      found.push_back({next->second, next->first});
    }
    return found;
  }

 private:
  void insert(Range pages) {
    starts_.emplace(pages.end, pages.start);
    watched_addresses.add(pages);
  }

  BareMap<uint64_t, uint64_t> starts_;  ///< each range's start, by its end
};

}  // namespace urnic::provider
