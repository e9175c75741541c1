// Keeps shared huge pages that are about to be unmapped. The kernel will not map them a second time
// without a descriptor, and a copy would part from the other processes that share them. So their
// mapping moves aside, in whole huge pages, and an empty one takes its place until the call.
#pragma once

#include <optional>

#include "provider/memory/page_table.h"
#include "provider/threads/thread_pause.h"

namespace urnic::provider {

/// Unless `commit` is called, it puts everything back.
class HugePageRescue {
 public:
  /// `doomed` is what the call will unmap or replace.
  explicit HugePageRescue(Range doomed) : doomed_(doomed) {}
  HugePageRescue(const HugePageRescue&) = delete;
  HugePageRescue& operator=(const HugePageRescue&) = delete;
  ~HugePageRescue();

  /// Where the span's pages are now. Empty if they are not huge pages, or cannot move. Their
  /// neighbours may move too, so the daemon must be held for all of `doomed`.
  Range keep(const Span& span);
  /// Follows the relocation of the spans, and frees the pages that none of them is in.
  void commit(PageTable& table);

 private:
  struct Move {
    Range from;
    uint64_t to;
    uint64_t page_bytes;
  };

  bool move_area_at(Range pages);

  Range doomed_;
  std::optional<ThreadPause> pause_;
  BareVector<Move> moves_;
};

/// Unmaps each huge page that those addresses touch, unless a span is in it.
void unmap_unused_huge_pages(const PageTable& table, Range addresses, uint64_t page_bytes);

}  // namespace urnic::provider
