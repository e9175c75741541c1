// Keeps shared huge pages that are about to be unmapped. The kernel will not map them a second time
// without a descriptor, and a copy would no longer be shared with other processes. So their mapping
// moves aside, in whole huge pages, and an empty mapping holds its place until the program's call.
#pragma once

#include <optional>

#include "provider/memory/page_table.h"
#include "provider/threads/thread_pause.h"

namespace urnic::provider {

/// Unless `commit` is called, the destructor puts the mappings back.
class HugePageRescue {
 public:
  /// `unmapped` is what the call will unmap or replace.
  explicit HugePageRescue(Range unmapped) : unmapped_(unmapped) {}
  HugePageRescue(const HugePageRescue&) = delete;
  HugePageRescue& operator=(const HugePageRescue&) = delete;
  ~HugePageRescue();

  /// Moves the span's pages aside and returns their new addresses. Empty if they are not huge
  /// pages, or cannot move. Neighbouring pages may move too, so the daemon must be held for all of
  /// `unmapped`.
  Range keep(const Span& span);
  /// Call this after the spans have been relocated. It frees the huge pages that hold no span.
  void commit(PageTable& table);

 private:
  struct Move {
    Range from;
    uint64_t to;
    uint64_t page_bytes;
  };

  bool move_area_at(Range pages);

  Range unmapped_;
  std::optional<ThreadPause> pause_;
  BareVector<Move> moves_;
};

/// Unmaps each huge page that those addresses touch, unless a span is in it.
void unmap_unused_huge_pages(const PageTable& table, Range addresses, uint64_t page_bytes);

}  // namespace urnic::provider
