#include "provider/memory/pinned_regions.h"

#include "provider/memory/moves.h"
#include "provider/memory/registration.h"

namespace urnic::provider {
namespace {

/// Moves back the pages that no region pins any more, and those that have been waiting.
void give_back_unpinned(const MemoryLock& lock, BareVector<Range> unpinned) {
  PageTable& table = lock.table();
  if (table.spans_in_file() == 0) table.waiting.clear();
  Mover mover(lock);
  if (!table.waiting.empty() && mover.can_move()) {
    for (const auto& [start, end] : table.waiting) unpinned.push_back({start, end});
    table.waiting.clear();
    table.unchecked_waiting_bytes = 0;
  }
  for (const Range& pages : unpinned) {
    table.check_moved_pages(pages);
    for (Span* span : table.cut(pages)) {
      if (span->is_moved() && span->pins.empty()) mover.give_back(*span);
    }
  }
  // If a bare system call has unmapped waiting pages, only this search finds and frees them.
  constexpr uint64_t kBytesBetweenSearches = uint64_t{32} << 20;
  if (table.unchecked_waiting_bytes > kBytesBetweenSearches) {
    table.find_moved_pages();
    table.unchecked_waiting_bytes = 0;
  }
}

/// Frees the region, and adds to `unpinned` the moved pages that it was the last to pin.
void unpin(PageTable& table, PinnedRegion& region, BareVector<Range>& unpinned) {
  BareVector<Range> changed;
  for (const auto& [position, span] : region.spans) {
    span->pins.erase(&region);
    if (span->place != Span::Place::kNowhere) changed.push_back(span->pages);
    if (span->is_moved() && span->pins.empty()) unpinned.push_back(span->pages);
    table.remove_if_unused(*span);
  }
  if (region.has_shared_extents) --table.regions_with_shared_extents;
  bare_delete(&region);
  for (const Range& pages : changed) table.join(pages);
}

void release_region(const MemoryLock& lock, PinnedRegion& region) {
  BareVector<Range> unpinned;
  unpin(lock.table(), region, unpinned);
  give_back_unpinned(lock, std::move(unpinned));
}

void release_handle(const MemoryLock& lock, Connection& connection, abi::Handle handle) {
  lock.table().on_demand_regions.erase({&connection, handle});
  const auto entry = lock.table().regions.extract({&connection, handle});
  if (!entry.empty()) release_region(lock, *entry.mapped());
}

}  // namespace

PinnedRegions::~PinnedRegions() {
  if (connection_.is_inherited()) return;
  const MemoryLock lock;
  PageTable& table = lock.table();
  std::erase_if(table.on_demand_regions,
                [&](const auto& entry) { return entry.first.first == &connection_; });
  BareVector<Range> unpinned;
  for (auto next =
           table.regions.lower_bound(std::pair<const Connection*, abi::Handle>(&connection_, 0));
       next != table.regions.end() && next->first.first == &connection_;
       next = table.regions.erase(next)) {
    unpin(table, *next->second, unpinned);
  }
  give_back_unpinned(lock, std::move(unpinned));
}

abi::Created PinnedRegions::add(const abi::RegisterRegion& command) {
  if (command.is_null != 0 || command.keeps_extents != 0) return connection_.call(command);
  const bool is_on_demand = (command.access & IBV_ACCESS_ON_DEMAND) != 0;
  std::array<char, 1024> reason{};
  abi::Created created{};
  Outcome outcome;
  {
    const MemoryLock lock;
    PinnedRegion* region = nullptr;
    if (is_on_demand) {
      outcome = connection_.try_call(command, created, {}, reason);
    } else {
      region = bare_new<PinnedRegion>(&connection_,
                                      Range{command.address, command.address + command.length});
      outcome = pin_and_register(lock, *region, command, shares_, created, reason);
    }
    if (outcome.error == 0) {
      // A re-registration replaces the region that had this handle.
      release_handle(lock, connection_, created.handle);
      if (is_on_demand) lock.table().on_demand_regions[{&connection_, created.handle}] = true;
      if (region != nullptr) lock.table().regions[{&connection_, created.handle}] = region;
    } else if (region != nullptr) {
      release_region(lock, *region);
    }
  }
  if (outcome.error != 0) outcome.raise();
  return created;
}

bool PinnedRegions::is_in_place(abi::Handle handle) const {
  const MemoryLock lock;
  const auto found = lock.table().regions.find(std::pair(&std::as_const(connection_), handle));
  return found == lock.table().regions.end() ||
         std::ranges::all_of(found->second->spans, [](const auto& entry) {
           const auto& [position, span] = entry;
           return span->place == Span::Place::kProgram && span->pages.start == position;
         });
}

void PinnedRegions::release(abi::Handle handle) {
  const MemoryLock lock;
  release_handle(lock, connection_, handle);
}

}  // namespace urnic::provider
