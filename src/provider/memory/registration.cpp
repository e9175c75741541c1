#include "provider/memory/registration.h"

#include "provider/bare/shared_file.h"
#include "provider/memory/daemon_view.h"
#include "provider/memory/moves.h"

namespace urnic::provider {
namespace {

/// Keeps one program from using up the daemon's mappings.
constexpr size_t kMaxRegionsWithSharedExtents = 4096;

/// Sends a region's extents in as few commands as it can. The first command registers the region.
class ExtentSender {
 public:
  ExtentSender(PinnedRegion& region, const abi::RegisterRegion& command, abi::Created& created,
               std::span<char> reason)
      : region_(region), command_(command), created_(created), reason_(reason) {}

  /// Pins the span. The daemon is offered `fd`, unless that is negative.
  void add(Span& span, int fd, uint64_t file_offset) {
    abi::RegionExtent extent = copied_extent(region_, span, span.pages.start);
    if (fd >= 0) {
      extent.kind = abi::RegionExtent::Kind::kShared;
      extent.is_lasting = span.backing == Span::Backing::kSharedMapping ? 1 : 0;
      extent.source += file_offset - span.pages.start;
      if (fd_ >= 0 && fd_ != fd) send();
    }
    if (!extend_last(extent)) {
      if (list_.count == list_.extents.size()) send();
      list_.extents[list_.count++] = extent;
    }
    PageTable::pin(span, region_, false);
    if (fd < 0) return;
    fd_ = fd;
    offered_.push_back(&span);
  }

  void send() {
    const std::span<const int> fds(&fd_, fd_ >= 0 ? 1 : 0);
    abi::RegisterExtents::Reply registered{};
    abi::SetExtents::Reply set{};
    if (!std::exchange(has_sent_, true)) {
      outcome_ = region_.connection->try_call(abi::RegisterExtents{command_, list_}, registered,
                                              fds, reason_);
      created_ = registered.created;
      region_.handle = created_.handle;
    } else if (outcome_.error == 0 && list_.count != 0) {
      region_.connection->try_call(abi::SetExtents{region_.handle, list_}, set, fds);
    }
    if (registered.is_mapped != 0 || set.is_mapped != 0) {
      for (Span* span : offered_) span->pins.at(&region_).is_shared = true;
      region_.has_shared_extents |= !offered_.empty();
    }
    list_ = {};
    fd_ = -1;
    offered_.clear();
  }

  Outcome take_outcome() { return std::move(outcome_); }

 private:
  bool extend_last(const abi::RegionExtent& extent) {
    if (list_.count == 0) return false;
    abi::RegionExtent& last = list_.extents[list_.count - 1];
    if (last.kind != extent.kind || last.reason != extent.reason ||
        last.source + last.length != extent.source) {
      return false;
    }
    last.length += extent.length;
    return true;
  }

  PinnedRegion& region_;
  const abi::RegisterRegion& command_;
  abi::Created& created_;
  std::span<char> reason_;
  bool has_sent_ = false;
  Outcome outcome_;
  abi::ExtentList list_{};
  int fd_ = -1;
  BareVector<Span*> offered_;
};

/// The areas cover `pages` exactly. If /proc cannot be read, nothing is known about the last area.
BareVector<Area> areas_covering(Range pages, bool& are_known) {
  BareVector<Area> found;
  AreaReader areas(pages);
  while (const Area* area = areas.next()) {
    if (area->range.start > pages.start) break;
    found.push_back(area->within(pages));
    pages.start = area->range.end;
  }
  are_known = pages.is_empty();
  if (!are_known) {
    found.push_back({.range = pages, .protection = kReadWrite, .backing = Area::Backing::kOther});
  }
  return found;
}

/// Adds spans for the pages of the region that have none.
void add_missing_spans(const MemoryLock& lock, Range bytes, std::span<const Area> areas,
                       std::optional<abi::CopyReason> reason_for_all) {
  PageTable& table = lock.table();
  const Range whole{pages_touched(0, bytes.start).end, pages_touched(bytes.end, 0).start};
  Mover mover(lock);
  for (const Area& area : areas) {
    for (const Range& gap : table.gaps(area.range)) {
      const Area part = area.within(gap);
      if (reason_for_all || area.is_shared) {
        table.add(span_in_place(part, reason_for_all.value_or(abi::CopyReason::kSharedMapping)));
        continue;
      }
      if (const Area inner = part.within(whole); !inner.range.is_empty()) mover.add_spans(inner);
      for (const Range& edge : table.gaps(gap)) {
        table.add(span_in_place(area.within(edge), abi::CopyReason::kPartialPage));
      }
    }
  }
}

}  // namespace

Outcome pin_and_register(const MemoryLock& lock, PinnedRegion& region,
                         const abi::RegisterRegion& command, bool shares, abi::Created& created,
                         std::span<char> reason) {
  PageTable& table = lock.table();
  const Range pages =
      command.length == 0 ? Range{} : pages_touched(command.address, command.length);
  table.check_moved_pages(pages);
  bool are_known = false;
  const BareVector<Area> areas = areas_covering(pages, are_known);
  const bool has_room = table.regions_with_shared_extents < kMaxRegionsWithSharedExtents;
  std::optional<abi::CopyReason> reason_for_all;
  if (!are_known) reason_for_all = abi::CopyReason::kNoPageFile;
  if (!has_room) reason_for_all = abi::CopyReason::kLimit;
  if (!shares) reason_for_all = abi::CopyReason::kCopyMode;
  add_missing_spans(lock, region.bytes, areas, reason_for_all);

  const bool may_share = shares && has_room;
  const bool has_file = may_share && table.spans_in_file() != 0 && table.file().is_intact();
  ExtentSender sender(region, command, created, reason);
  for (const Area& area : areas) {
    std::optional<SharedFile> file;
    if (may_share && area.is_shared && area.backing != Area::Backing::kPageFile) {
      file.emplace(area, (command.access & IBV_ACCESS_LOCAL_WRITE) != 0);
    }
    for (Span* span : table.cut(area.range)) {
      if (span->backing == Span::Backing::kPageFile) {
        sender.add(*span, has_file ? table.file().fd() : -1, span->offset);
      } else {
        sender.add(*span, file ? file->fd() : -1, area.within(span->pages).offset);
      }
    }
    // The descriptor is about to be closed.
    if (file && file->fd() >= 0) sender.send();
  }
  sender.send();
  if (region.has_shared_extents) ++table.regions_with_shared_extents;
  return sender.take_outcome();
}

}  // namespace urnic::provider
