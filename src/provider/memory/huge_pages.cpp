#include "provider/memory/huge_pages.h"

#include "provider/bare/memory_map.h"

namespace urnic::provider {
namespace {

/// An mremap that changes nothing is refused for an address within a huge page. That is so from
/// Linux 5.16 on, which is also the first that can move huge pages.
uint64_t page_bytes_of(const Area& area) {
  uint64_t bytes = page_size();
  while (bytes < area.range.length() &&
         bare_call(SYS_mremap, area.range.start + bytes, 1, 1, 0) == -EINVAL) {
    bytes *= 2;
  }
  return bytes;
}

}  // namespace

HugePageRescue::~HugePageRescue() {
  for (const Move& move : moves_) {
    move_pages_to({move.to, move.to + move.from.length()}, move.from.start);
  }
}

Range HugePageRescue::keep(const Span& span) {
  const auto holds_span = [&](const Move& move) {
    return move.from.start <= span.pages.start && span.pages.end <= move.from.end;
  };
  if (std::ranges::none_of(moves_, holds_span) && !move_area_at(span.pages)) return {};
  const Move& move = *std::ranges::find_if(moves_, holds_span);
  const uint64_t start = move.to + (span.pages.start - move.from.start);
  return {start, start + span.pages.length()};
}

bool HugePageRescue::move_area_at(Range pages) {
  AreaReader areas(pages);
  const Area* area = areas.next();
  if (area == nullptr || !area->is_shared) return false;
  const Range from = area->range.within(unmapped_);
  const uint64_t page_bytes = page_bytes_of(*area);
  if (page_bytes == page_size() || (from.start | from.end) % page_bytes != 0 ||
      pages.start < from.start || pages.end > from.end) {
    return false;
  }
  // Another thread's mmap could take the addresses while they are free, and then lose them.
  if (!pause_) pause_.emplace();
  if (!pause_->is_complete()) return false;

  const Range room = map_aside(from.length() + page_bytes, PROT_NONE);
  if (room.is_empty()) return false;
  const uint64_t to = (room.start / page_bytes + 1) * page_bytes;
  if (room.overlaps(unmapped_) || move_pages_to(from, to) != 0) {
    unmap_pages(room);
    return false;
  }
  map_over(from, PROT_NONE, kAnonymous);
  unmap_pages({room.start, to});
  unmap_pages({to + from.length(), room.end});
  moves_.push_back({from, to, page_bytes});
  return true;
}

void HugePageRescue::commit(PageTable& table) {
  for (const Move& move : moves_) {
    const Range pages{move.to, move.to + move.from.length()};
    for (Span* span : table.cut(pages)) span->huge_page_bytes = move.page_bytes;
    // The calls for single spans fail where a span covers only part of a huge page.
    if (!protect_pages(pages, kReadWrite)) protect_pages(pages, PROT_READ);
    advise_pages(pages, MADV_DONTFORK);
    unmap_unused_huge_pages(table, pages, move.page_bytes);
  }
  moves_.clear();
}

void unmap_unused_huge_pages(const PageTable& table, Range addresses, uint64_t page_bytes) {
  const uint64_t start = addresses.start / page_bytes * page_bytes;
  const uint64_t end = (addresses.end + page_bytes - 1) / page_bytes * page_bytes;
  for (const Range& gap : table.gaps({start, end})) {
    const Range whole{(gap.start + page_bytes - 1) / page_bytes * page_bytes,
                      gap.end / page_bytes * page_bytes};
    if (!whole.is_empty()) unmap_pages(whole);
  }
}

}  // namespace urnic::provider
