#include "provider/memory/shared_pages.h"

#include <pthread.h>
#include <sys/syscall.h>

#include "provider/memory/page_file.h"

namespace urnic::provider {
namespace {

// Linux allows a process 65,530 mappings by default, and each of ours may split another in two.
constexpr size_t kMaxMappedRegions = 4096;
constexpr size_t kMaxPageFileAreas = 8192;
/// Counting the areas is slow, so at the limit it is done once in this many registrations.
constexpr unsigned kRefusalsBetweenCounts = 1024;

struct PageAccount {
  /// Whether more areas may be made. Those that are gone show only in a new count.
  bool has_room() {
    if (areas < kMaxPageFileAreas) return true;
    if (refusals++ % kRefusalsBetweenCounts != 0) return false;
    if (const auto all = all_areas()) {
      areas = std::ranges::count(*all, Area::Backing::kPageFile, &Area::backing);
    }
    if (areas < kMaxPageFileAreas / 2) refusals = 0;
    return areas < kMaxPageFileAreas;
  }

  std::optional<PageFile> file;  ///< while any of it is held
  RangeCounts held_offsets;
  RangeCounts moved_addresses;
  RangeCounts staying_addresses;
  size_t mapped_regions = 0;
  size_t areas = 0;
  unsigned refusals = 0;
};

// None of these has a destructor, as a program may deregister from its own exit handlers.
constinit std::mutex page_mutex;
constinit PageAccount* page_account = nullptr;
constinit PageSnapshot fork_snapshot;

void snapshot_before_fork() {
  page_mutex.lock();
  if (page_account != nullptr && page_account->file) fork_snapshot.take(*page_account->file);
}

void resume_parent() {
  fork_snapshot.discard();
  page_mutex.unlock();
}

void detach_child() {
  if (!fork_snapshot.install()) {
    constexpr std::string_view kMessage =
        "urnic: a forked child cannot have its own copy of registered memory, for want of memory, "
        "descriptors or /proc, and ends; use posix_spawn() or --dma copy\n";
    ::syscall(SYS_write, STDERR_FILENO, kMessage.data(), kMessage.size());
    ::_exit(127);
  }
  fork_snapshot.discard();
  // Only the file goes: another library's handler may have yet to unlock the allocator.
  if (page_account != nullptr) page_account->file.reset();
  page_account = nullptr;
  page_mutex.unlock();
}

/// The earliest handlers are the last to run before a fork and the first in the child, so the
/// others' stores go to the right process.
[[gnu::constructor(101)]] void watch_forks() {
  ::pthread_atfork(snapshot_before_fork, resume_parent, detach_child);
}

/// Of parts in order of address, the longest stretch without a gap that one command can describe.
std::span<const Area> longest_stretch(std::span<const Area> parts) {
  std::span<const Area> best;
  uint64_t best_length = 0;
  for (size_t first = 0, last = 0; last < parts.size(); ++last) {
    if (last != 0 && parts[last - 1].range.end != parts[last].range.start) first = last;
    if (last - first == abi::kMaxPageRuns) ++first;
    const uint64_t length = parts[last].range.end - parts[first].range.start;
    if (length <= best_length) continue;
    best = parts.subspan(first, last - first + 1);
    best_length = length;
  }
  return best;
}

}  // namespace

PageClaim::PageClaim(const abi::RegisterRegion& command, abi::MovedPages& pages) {
  const uint64_t page = ::getpagesize();
  const auto round_down = [&](uint64_t address) { return address - address % page; };
  const uint64_t start = std::min(command.address, round_down(UINT64_MAX));
  const uint64_t end = start + std::min(command.length, round_down(UINT64_MAX) - start);
  const Range touched{round_down(start), round_down(end + page - 1)};
  const Range whole{round_down(start + page - 1), round_down(end)};

  const std::scoped_lock lock(page_mutex);
  if (page_account == nullptr) page_account = new PageAccount;
  PageAccount& account = *page_account;
  const bool maps = !whole.is_empty() && (command.access & IBV_ACCESS_ON_DEMAND) == 0 &&
                    command.device_memory == 0 && account.mapped_regions < kMaxMappedRegions;
  std::vector<Area> areas;
  if (maps || account.moved_addresses.covers_any_of(touched)) {
    areas = areas_in(touched).value_or(areas);
  }
  if (maps && !account.file) account.file.emplace();
  const bool usable = maps && account.file->is_intact();
  if (usable) move(whole, areas);

  uint64_t next = touched.start;
  for (const Area& area : areas) {
    if (!account.file || !account.file->backs(area)) continue;
    const Area& part = moved_.emplace_back(area.within(touched));
    if (next < part.range.start) staying_.push_back({next, part.range.start});
    next = part.range.end;
    account.held_offsets.add(part.offsets());
    account.moved_addresses.add(part.range);
  }
  if (next < touched.end) staying_.push_back({next, touched.end});
  for (const Range& range : staying_) account.staying_addresses.add(range);

  if (usable) offer(whole, pages);
  if (account.held_offsets.is_empty()) account.file.reset();
}

/// Adds what it has moved to `areas`, which stay in order.
void PageClaim::move(Range whole, std::vector<Area>& areas) {
  PageAccount& account = *page_account;
  std::vector<Area> parts;
  for (const Area& area : areas) {
    const Area part = area.within(whole);
    if (part.range.is_empty()) continue;
    if (account.file->backs(area)) {
      parts.push_back(part);
    } else if (PageFile::can_take(area) && account.has_room()) {
      for (const Range& gap : account.staying_addresses.gaps(part.range)) {
        parts.push_back(part.within(gap));
      }
    }
  }
  areas.reserve(areas.size() + abi::kMaxPageRuns);
  for (const Area& part : longest_stretch(parts)) {
    if (part.is_shared) continue;
    const Area moved = account.file->take(part.range);
    if (!moved.range.is_empty()) areas.push_back(moved);
    account.areas += 2;  // it may have split one of ours
  }
  std::ranges::sort(areas, {}, [](const Area& area) { return area.range.start; });
}

void PageClaim::offer(Range whole, abi::MovedPages& pages) {
  std::vector<Area> parts;
  for (const Area& area : moved_) {
    if (const Area part = area.within(whole); !part.range.is_empty()) parts.push_back(part);
  }
  const std::span<const Area> stretch = longest_stretch(parts);
  if (stretch.empty()) return;
  pages.address = stretch.front().range.start;
  for (const Area& part : stretch) {
    pages.runs.at(pages.count++) = {part.offset, part.range.length()};
  }
  fd_ = page_account->file->fd();
  ++page_account->mapped_regions;
}

PageClaim::~PageClaim() {
  if (generation_.is_inherited()) return;
  const std::scoped_lock lock(page_mutex);
  if (page_account == nullptr) return;
  PageAccount& account = *page_account;
  if (fd_ >= 0) --account.mapped_regions;
  for (const Range& range : staying_) account.staying_addresses.remove(range);
  if (!account.file) return;
  try {
    for (const Area& area : moved_) {
      account.moved_addresses.remove(area.range);
      account.held_offsets.remove(area.offsets());
      for (const Range& unheld : account.held_offsets.gaps(area.offsets())) {
        const Range rest{unheld.end, PageFile::end_of_slot(unheld.start)};
        account.file->give_back(unheld, area.range.start + (unheld.start - area.offset),
                                !account.held_offsets.covers_any_of(rest));
        ++account.areas;
      }
    }
  } catch (const std::bad_alloc&) {
    return;  // The pages stay in the file, with their contents.
  }
  if (account.held_offsets.is_empty()) account.file.reset();
}

abi::Created SharedPages::register_region(Connection& connection,
                                          const abi::RegisterRegion& command) {
  if (!enabled_ || command.is_null != 0) return connection.call(command);
  abi::RegisterMappedRegion mapped{command};
  auto claim = std::make_unique<PageClaim>(command, mapped.pages);
  const int fd = claim->fd();
  const abi::Created created =
      fd >= 0 ? connection.call(mapped, {&fd, 1}) : connection.call(command);
  // The claim of a region that this replaces is dropped after the lock.
  const std::scoped_lock lock(mutex_);
  claims_[created.handle].swap(claim);
  return created;
}

void SharedPages::release(abi::Handle region) {
  decltype(claims_)::node_type dropped;
  const std::scoped_lock lock(mutex_);
  dropped = claims_.extract(region);
}

}  // namespace urnic::provider
