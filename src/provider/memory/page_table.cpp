#include "provider/memory/page_table.h"

#include "provider/memory/huge_pages.h"

#include "provider/memory/daemon_view.h"

namespace urnic::provider {
namespace {

bool continues(const Span& first, const Span& second) {
  const uint64_t length = first.pages.length();
  const auto same_pin = [&](const auto& one, const auto& other) {
    return one.first == other.first && one.second.is_shared == other.second.is_shared &&
           one.second.position + length == other.second.position;
  };
  // Two shared mappings may be of different files.
  return first.pages.end == second.pages.start && first.backing == second.backing &&
         first.backing != Span::Backing::kSharedMapping && first.place == second.place &&
         first.reason == second.reason && first.protection == second.protection &&
         (first.backing != Span::Backing::kPageFile || first.offsets().end == second.offset) &&
         std::ranges::equal(first.pins, second.pins, same_pin);
}

}  // namespace

void PageTable::index(Span& span) {
  if (span.place == Span::Place::kNowhere) return;
  by_end_.emplace(span.pages.end, &span);
  watched_addresses.add(span.pages);
  if (span.backing == Span::Backing::kPageFile) mapped_file_bytes_ += span.pages.length();
}

void PageTable::unindex(const Span& span) {
  if (span.place == Span::Place::kNowhere) return;
  by_end_.erase(span.pages.end);
  watched_addresses.remove(span.pages);
  if (span.backing == Span::Backing::kPageFile) mapped_file_bytes_ -= span.pages.length();
}

Span& PageTable::add(const Span& span) {
  Span& added = *bare_new<Span>(span);
  if (added.backing == Span::Backing::kPageFile) ++spans_in_file_;
  index(added);
  return added;
}

void PageTable::erase(Span& span) {
  unindex(span);
  for (const auto& [region, pin] : span.pins) region->spans.erase(pin.position);
  if (span.backing == Span::Backing::kPageFile) --spans_in_file_;
  bare_delete(&span);
}

const Span* PageTable::span_at(uint64_t address) const {
  const auto found = by_end_.upper_bound(address);
  return found != by_end_.end() && found->second->pages.start <= address ? found->second : nullptr;
}

Span* PageTable::split(Span& span, uint64_t length) {
  if (length >= span.pages.length()) return nullptr;
  const KeptWatched kept(span.pages);
  unindex(span);
  const Range whole = span.pages;
  Span& rest = *bare_new<Span>(span);
  if (rest.backing == Span::Backing::kPageFile) ++spans_in_file_;
  span.pages.end = rest.pages.start = whole.start + length;
  rest.offset += length;
  for (auto& [region, pin] : rest.pins) region->spans.emplace(pin.position += length, &rest);
  index(span);
  index(rest);
  return &rest;
}

BareVector<Span*> PageTable::cut(Range pages) {
  BareVector<Span*> inside;
  if (pages.is_empty()) return inside;
  for (auto next = by_end_.upper_bound(pages.start);
       next != by_end_.end() && next->second->pages.start < pages.end; ++next) {
    inside.push_back(next->second);
  }
  if (inside.empty()) return inside;
  if (Span* first = inside.front(); first->pages.start < pages.start) {
    inside.front() = split(*first, pages.start - first->pages.start);
  }
  split(*inside.back(), pages.end - inside.back()->pages.start);
  return inside;
}

BareVector<Range> PageTable::gaps(Range pages) const {
  BareVector<Range> found;
  for (auto next = by_end_.upper_bound(pages.start);
       next != by_end_.end() && next->second->pages.start < pages.end; ++next) {
    const Range taken = next->second->pages;
    if (pages.start < taken.start) found.push_back({pages.start, taken.start});
    pages.start = taken.end;
  }
  if (!pages.is_empty()) found.push_back(pages);
  return found;
}

BareVector<Span*> PageTable::moved_spans() const {
  BareVector<Span*> moved;
  if (spans_in_file_ == 0) return moved;
  for (const auto& [end, span] : by_end_) {
    if (span->is_moved()) moved.push_back(span);
  }
  return moved;
}

void PageTable::join(Range pages) {
  for (auto first = by_end_.lower_bound(pages.start);
       first != by_end_.end() && first->first <= pages.end;) {
    const auto second = std::next(first);
    if (second == by_end_.end() || !continues(*first->second, *second->second)) {
      first = second;
      continue;
    }
    Span& span = *first->second;
    const Range whole{span.pages.start, second->first};
    const KeptWatched kept(whole);
    erase(*second->second);
    unindex(span);
    span.pages = whole;
    index(span);
    first = by_end_.find(whole.end);
  }
}

void PageTable::relocate(Span& span, Span::Place place, uint64_t address) {
  unindex(span);
  span.place = place;
  span.pages = {address, address + span.pages.length()};
  index(span);
}

void PageTable::make_private(Span& span, abi::CopyReason reason) {
  if (span.backing == Span::Backing::kPageFile) --spans_in_file_;
  const KeptWatched kept(span.pages);
  unindex(span);
  span.backing = Span::Backing::kPrivate;
  index(span);
  span.reason = reason;
  for (auto& [region, pin] : span.pins) pin.is_shared = false;
}

void PageTable::remove_if_unused(Span& span) {
  if (!span.pins.empty() || span.is_moved()) return;
  if (span.place == Span::Place::kAside && span.huge_page_bytes != 0) {
    const Range pages = span.pages;
    const uint64_t page_bytes = span.huge_page_bytes;
    erase(span);
    return unmap_unused_huge_pages(*this, pages, page_bytes);
  }
  if (span.place == Span::Place::kAside) unmap_pages(span.pages);
  if (span.backing == Span::Backing::kPageFile) file_->free(span.offsets());
  erase(span);
}

void PageTable::pin(Span& span, PinnedRegion& region, bool is_shared) {
  span.pins.emplace(&region, Pin{span.pages.start, is_shared});
  region.spans.emplace(span.pages.start, &span);
}

bool PageTable::agrees_with_areas(Range pages) const {
  BareVector<Area> in_file;
  AreaReader areas(pages);
  while (const Area* area = areas.next()) {
    if (file_->backs(*area)) in_file.push_back(area->within(pages));
  }
  if (areas.has_failed()) return true;
  uint64_t bytes = 0;
  for (Area& area : in_file) {
    bytes += area.range.length();
    while (!area.range.is_empty()) {
      const Span* span = span_at(area.range.start);
      if (span == nullptr || span->backing != Span::Backing::kPageFile ||
          span->offset + (area.range.start - span->pages.start) != area.offset ||
          span->protection != area.protection) {
        return false;
      }
      area = area.within({span->pages.end, UINT64_MAX});
    }
  }
  for (auto next = by_end_.upper_bound(pages.start);
       next != by_end_.end() && next->second->pages.start < pages.end; ++next) {
    const Span& span = *next->second;
    if (span.backing == Span::Backing::kPageFile) bytes -= span.pages.within(pages).length();
  }
  return bytes == 0;
}

void PageTable::check_moved_pages(Range pages) {
  if (file_ && !agrees_with_areas(pages)) find_moved_pages();
}

void PageTable::find_moved_pages() {
  if (!file_) return;
  BareVector<Area> in_file;
  {
    AreaReader areas(AreaReader::kEverything);
    while (const Area* area = areas.next()) {
      if (file_->backs(*area)) in_file.push_back(*area);
    }
    if (areas.has_failed()) return;
  }
  const KeptWatched kept(AreaReader::kEverything);
  struct Missing {
    Span* span;
    uint64_t last_address;
  };
  BareMap<uint64_t, Missing> missing;  // by the end of their offsets
  for (Span* span : moved_spans()) {
    missing.emplace(span->offsets().end, Missing{span, span->pages.start});
    relocate(*span, Span::Place::kNowhere);
  }
  const auto split_missing = [&](uint64_t offset) {
    const auto found = missing.upper_bound(offset);
    if (found == missing.end() || found->second.span->offset >= offset) return;
    const Missing first = found->second;
    const uint64_t length = offset - first.span->offset;
    found->second = {split(*first.span, length), first.last_address + length};
    missing.emplace(offset, first);
  };

  for (const Area& area : in_file) {
    for (Span* other : cut(area.range)) {
      if (other->backing == Span::Backing::kPageFile) continue;  // the shim's own, kept aside
      relocate(*other, Span::Place::kNowhere);
      send_extents(*other);
      remove_if_unused(*other);
    }
    split_missing(area.offset);
    split_missing(area.offsets().end);
    for (auto next = missing.upper_bound(area.offset);
         next != missing.end() && next->first <= area.offsets().end;) {
      const auto [span, last_address] = next->second;
      const uint64_t address = area.range.start + (span->offset - area.offset);
      span->protection = area.protection;
      relocate(*span, Span::Place::kProgram, address);
      if (address != last_address) send_extents(*span);
      next = missing.erase(next);
    }
    // The remaining gaps are where the area has grown.
    for (const Range& gap : gaps(area.range)) {
      add({gap, Span::Backing::kPageFile, Span::Place::kProgram, abi::CopyReason::kLimit,
           area.protection, area.within(gap).offset});
      leave_waiting(gap);
    }
  }
  for (const auto& [end, gone] : missing) {
    send_extents(*gone.span);
    remove_if_unused(*gone.span);
  }
}

void PageTable::abandon(bool closes_file) {
  for (const auto& [end, span] : by_end_) watched_addresses.remove(span->pages);
  if (closes_file) file_.reset();
}

}  // namespace urnic::provider
