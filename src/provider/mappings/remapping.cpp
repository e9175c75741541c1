// mremap. Pinned pages go wherever their mapping goes, and their keys follow them.

#include "provider/mappings/eviction.h"
#include "provider/mappings/mapping_changes.h"
#include "provider/mappings/page_observer.h"
#include "provider/memory/memory_lock.h"

namespace urnic::provider {
namespace {

/// For when /proc cannot be read: the moved spans, and what lies between them.
BareVector<Area> parts_by_spans(PageTable& table, Range pages) {
  BareVector<Area> parts;
  for (const Span* span : table.cut(pages)) {
    if (!span->is_moved()) continue;
    for (const Range part : {Range{pages.start, span->pages.start}, span->pages}) {
      if (!part.is_empty()) parts.push_back({.range = part, .protection = span->protection});
    }
    pages.start = span->pages.end;
  }
  if (!parts.empty() && !pages.is_empty()) {
    parts.push_back({.range = pages, .protection = parts.back().protection});
  }
  return parts;
}

/// The areas of what the program takes for one private mapping, which moves of its pages have
/// divided. Empty if the pages are anything else.
BareVector<Area> parts_of_divided_mapping(PageTable& table, Range pages) {
  BareVector<Area> parts;
  AreaReader areas(pages);
  while (const Area* area = areas.next()) {
    const bool is_private = area->backing == Area::Backing::kAnonymous ||
                            (area->backing == Area::Backing::kPageFile && !area->is_shared);
    if ((!is_private && !table.is_in_file(*area)) || area->range.start > pages.start ||
        (!parts.empty() && area->protection != parts.front().protection)) {
      return {};
    }
    parts.push_back(area->within(pages));
    pages.start = area->range.end;
  }
  if (areas.has_failed()) return parts_by_spans(table, pages);
  if (!pages.is_empty() || parts.size() < 2) parts.clear();
  return parts;
}

/// Does for a divided mapping what the kernel does only for one area. `kept` is the part that is
/// not cut off. Returns the new address, or a negated errno.
long remap_divided(PageTable& table, const Remapping& request, Range kept) {
  const BareVector<Area> parts = parts_of_divided_mapping(table, kept);
  if (parts.empty()) return -EFAULT;
  const int protection = parts.front().protection;
  const uint64_t new_length = pages_touched(0, request.new_length).length();
  const bool must_move = (request.flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0;
  if (!must_move && bare_call(SYS_mmap, kept.end, new_length - kept.length(), protection,
                              kAnonymous | MAP_FIXED_NOREPLACE, -1, 0) >= 0) {
    return static_cast<long>(kept.start);
  }
  if ((request.flags & MREMAP_MAYMOVE) == 0) return -ENOMEM;

  const bool is_fixed = (request.flags & MREMAP_FIXED) != 0;
  const long start = bare_call(SYS_mmap, is_fixed ? request.new_address : 0, new_length, protection,
                               kAnonymous | (is_fixed ? MAP_FIXED : 0), -1, 0);
  if (start < 0) return start;
  const auto destination = [&](const Area& part) {
    return Range{start + (part.range.start - kept.start), start + (part.range.end - kept.start)};
  };
  for (size_t done = 0; done < parts.size(); ++done) {
    const long error = move_pages_to(parts[done].range, destination(parts[done]).start,
                                     request.flags & MREMAP_DONTUNMAP);
    if (error == 0) continue;
    while (done-- != 0) move_pages_to(destination(parts[done]), parts[done].range.start);
    unmap_pages({static_cast<uint64_t>(start), start + new_length});
    return error;
  }
  const Range cut_off{kept.end, pages_touched(request.address, request.length).end};
  if (!cut_off.is_empty()) unmap_pages(cut_off);
  return start;
}

/// Puts zeros where the kernel has left a mapping of the page file, in the place of new memory.
/// `last` is the span at the end of what was remapped, if there is one.
void replace_page_file(Range pages, const Span* last) {
  if (last != nullptr && last->is_moved() && map_over(pages, last->protection, kAnonymous)) return;
  BareVector<Area> found;
  for (AreaReader areas(pages); const Area* area = areas.next();) {
    if (area->backing == Area::Backing::kPageFile) found.push_back(area->within(pages));
  }
  for (const Area& area : found) map_over(area.range, area.protection, kAnonymous);
}

void follow_move(const MemoryLock& lock, Range from, uint64_t to) {
  PageTable& table = lock.table();
  if (page_observer != nullptr) page_observer->lost(from);
  const Range destination{to, to + from.length()};
  // Any span here was unmapped by a bare system call.
  for (Span* stale : table.cut(destination)) {
    table.relocate(*stale, Span::Place::kNowhere);
    send_extents(*stale);
    table.remove_if_unused(*stale);
  }
  for (Span* span : table.cut(from)) {
    table.relocate(*span, span->place, to + (span->pages.start - from.start));
    send_extents(*span);
    if (span->pins.empty()) table.leave_waiting(span->pages);
  }
}

}  // namespace

long around_mremap(const Remapping& request, RealCall call) {
  if (request.address % page_size() != 0 || MemoryLock::is_held_here()) return call();
  const Range old = pages_touched(request.address, request.length);
  const uint64_t new_length = pages_touched(0, request.new_length).length();
  const Range kept = pages_touched(old.start, std::min(old.length(), new_length));
  const Range replaced = (request.flags & MREMAP_FIXED) != 0
                             ? pages_touched(request.new_address, new_length)
                             : Range{};
  if (new_length == 0 || replaced.overlaps(old) ||
      (!MemoryLock::has_moved_pages && !watched_addresses.may_overlap(old) &&
       !watched_addresses.may_overlap(replaced))) {
    return call();
  }

  const MemoryLock lock;
  PageTable& table = lock.table();
  if (page_observer != nullptr) page_observer->will_change(kept);
  DaemonHold hold;
  Eviction cut_off(table, hold, {kept.end, old.end}, Loss::kMapping);
  Eviction overwritten(table, hold, replaced, Loss::kMapping);
  for (const Span* span : table.cut(kept)) hold.add_copiers(*span);
  const int errno_before = errno;
  // Even a call that fails notifies any registration cache that hooks the C library.
  long result = call();
  if (result == -1 && errno == EFAULT && MemoryLock::has_moved_pages) {
    result = remap_divided(table, request, kept);
    errno = result < 0 ? static_cast<int>(-result) : errno_before;
  }
  if (result < 0) return -1;

  cut_off.commit();
  overwritten.commit();
  const Range now = pages_touched(result, new_length);
  if (now.start != old.start) follow_move(lock, kept, now.start);
  const bool leaves_old = (request.flags & MREMAP_DONTUNMAP) != 0;
  if (MemoryLock::has_moved_pages && !old.is_empty()) {
    const Span* last = table.span_at(now.start + kept.length() - 1);
    if (new_length > old.length()) replace_page_file({now.start + old.length(), now.end}, last);
    if (leaves_old) replace_page_file(old, last);
  }
  const bool is_advised = !lock.advised().overlapping(kept).empty();
  lock.advised().remove(now);
  if (!leaves_old) lock.advised().remove(old);
  if (is_advised) lock.advised().add(now);
  return result;
}

}  // namespace urnic::provider
