// madvise and mprotect.

#include <climits>

#include "provider/mappings/eviction.h"
#include "provider/mappings/mapping_changes.h"
#include "provider/mappings/wiped_pages.h"
#include "provider/memory/moves.h"

namespace urnic::provider {
namespace {

// Older headers lack these.
constexpr int kDontNeedLocked = 24;
constexpr int kGuardInstall = 102;

/// The kernel applies advice to the mapped pages, and only then fails for any holes.
bool has_taken_advice(long result) { return result == 0 || errno == ENOMEM; }

long around_dropping(const MemoryLock& lock, Range pages, Loss loss, RealCall call) {
  DaemonHold hold;
  Eviction eviction(lock.table(), hold, pages, loss);
  const long result = call();
  if (has_taken_advice(result)) eviction.commit();
  return result;
}

/// Takes pages out of the page file, before they get advice or a key that a later move would lose.
void make_pages_private(const MemoryLock& lock, Range pages) {
  lock.table().check_moved_pages(pages);
  Mover mover(lock);
  for (Span* span : lock.table().cut(pages)) {
    if (span->is_moved() && !mover.may_have_io_in_flight())
      mover.unshare(*span, abi::CopyReason::kAdvice);
  }
}

/// Linux never takes a pinned page that is lazily freed, so the program and its keys keep it.
long free_lazily(const MemoryLock& lock, Range pages, RealCall call) {
  PageTable& table = lock.table();
  const BareVector<Span*> spans = table.cut(pages);
  if (spans.empty()) return call();
  if (has_locked_pages(pages) || std::ranges::any_of(spans, [](const Span* span) {
        return span->backing == Span::Backing::kSharedMapping;
      })) {
    return errno = EINVAL, -1;
  }
  long result = 0;
  for (const Range& gap : table.gaps(pages)) {
    if (const long error = advise_pages(gap, MADV_FREE); error == -ENOMEM) result = error;
  }
  table.join(pages);
  return result == 0 ? 0 : (errno = ENOMEM, -1);
}

/// Moved pages that became private beside running threads are still a mapping of the page file.
bool is_left_in_file(const Area& area) {
  return area.backing == Area::Backing::kPageFile && !area.is_shared;
}

/// Whether the kernel's only objection to freeing the pages lazily is the page file.
bool is_anonymous_to_program(Range pages) {
  AreaReader areas(pages);
  while (const Area* area = areas.next()) {
    if (area->backing != Area::Backing::kAnonymous && !is_left_in_file(*area)) return false;
  }
  return !areas.has_failed() && !has_locked_pages(pages);
}

/// Gives the kernel the advice for the areas that it will take it for, and notes the others.
long around_wiping(Range pages, RealCall call) {
  BareVector<Area> parts;
  for (AreaReader areas(MemoryLock::has_moved_pages ? pages : Range{});
       const Area* area = areas.next();) {
    parts.push_back(area->within(pages));
  }
  if (std::ranges::count(parts, Area::Backing::kPageFile, &Area::backing) == 0) return call();
  uint64_t mapped_bytes = 0;
  for (const Area& part : parts) {
    if (part.backing == Area::Backing::kPageFile) {
      wipe_on_fork(part);
    } else if (const long error = advise_pages(part.range, MADV_WIPEONFORK); error != 0) {
      return errno = static_cast<int>(-error), -1;
    }
    mapped_bytes += part.range.length();
  }
  return mapped_bytes == pages.length() ? 0 : (errno = ENOMEM, -1);
}

long around_lazy_free(Range pages, RealCall call) {
  const int errno_before = errno;
  const long result =
      MemoryLock::is_needed_for(pages) ? free_lazily(MemoryLock(), pages, call) : call();
  if (result == 0 || errno != EINVAL || !MemoryLock::has_moved_pages || pages.is_empty() ||
      !is_anonymous_to_program(pages)) {
    return result;
  }
  errno = errno_before;
  return 0;
}

/// The pages before the first locked page.
Range unlocked_start(Range pages) {
  Range unknown = pages;
  while (!unknown.is_empty()) {
    const uint64_t middle = pages_touched(unknown.start, (unknown.length() + 1) / 2).end;
    if (has_locked_pages({unknown.start, middle})) {
      if (middle - unknown.start == page_size()) break;
      unknown.end = middle;
    } else {
      unknown.start = middle;
    }
  }
  return {pages.start, unknown.start};
}

long around_discarding(Range pages, int advice, RealCall call) {
  if (!MemoryLock::is_needed_for(pages)) return call();
  const MemoryLock lock;
  PageTable& table = lock.table();
  table.check_moved_pages(pages);
  if (advice == MADV_REMOVE) {
    // The kernel would refuse this advice for private pages, which moved pages stand in for.
    if (std::ranges::any_of(table.cut(pages), &Span::is_moved)) return errno = EINVAL, -1;
  } else if (advice != MADV_DONTNEED) {
    Mover mover(lock);
    for (Span* span : table.cut(pages)) {
      if (span->is_moved()) mover.unshare(*span, abi::CopyReason::kAdvice);
    }
  }
  const Loss loss = advice == MADV_REMOVE     ? Loss::kFilePages
                    : advice == MADV_DONTNEED ? Loss::kPrivatePages
                                              : Loss::kAllPrivatePages;
  if (advice == kDontNeedLocked || !has_locked_pages(pages)) {
    return around_dropping(lock, pages, loss, call);
  }
  // The kernel drops pages up to the first that is locked, and then fails.
  const Range dropped = unlocked_start(pages);
  around_dropping(lock, dropped, loss, [&] {
    const long result = advise_pages(dropped, advice);
    return result == 0 ? 0 : (errno = static_cast<int>(-result), -1);
  });
  return call();
}

}  // namespace

long around_madvise(uint64_t address, uint64_t length, int advice, RealCall call) {
  const Range pages = pages_named(address, length);
  switch (advice) {
    case MADV_DONTFORK:
    case MADV_WIPEONFORK:
    case MADV_DONTDUMP: {
      if (MemoryLock::is_held_here()) return call();
      const MemoryLock lock;
      make_pages_private(lock, pages);
      const long result = advice == MADV_WIPEONFORK ? around_wiping(pages, call) : call();
      if (has_taken_advice(result)) lock.advised().add(pages);
      return result;
    }
    case MADV_KEEPONFORK: {
      if (!MemoryLock::is_needed_for(pages)) return call();
      const MemoryLock lock;
      keep_on_fork(pages);
      return call();
    }
    case MADV_FREE: return around_lazy_free(pages, call);
    case MADV_DONTNEED:
    case kDontNeedLocked:
    case kGuardInstall:
    case MADV_REMOVE: break;
    default: return call();
  }
  return around_discarding(pages_to_lose(address, length), advice, call);
}

long around_process_madvise(int process, const iovec* ranges, size_t count, int advice,
                            unsigned flags, RealCall call) {
  const auto advise = [&](const iovec* list, size_t size) {
    const long result = bare_call(SYS_process_madvise, process, list, size, advice, flags);
    return result >= 0 ? result : (errno = static_cast<int>(-result), -1);
  };
  // Any other advice is for the caller's own process only, so the empty call fails for the others.
  constexpr int kCollapse = 25;
  const iovec nothing{};
  if (advice == MADV_COLD || advice == MADV_PAGEOUT || advice == MADV_WILLNEED ||
      advice == kCollapse || count > IOV_MAX || ranges == nullptr || advise(&nothing, 1) != 0) {
    return call();
  }
  long total = 0;
  for (const iovec& range : std::span(ranges, count)) {
    if (around_madvise(reinterpret_cast<uintptr_t>(range.iov_base), range.iov_len, advice,
                       [&] { return std::min(0L, advise(&range, 1)); }) != 0) {
      return total != 0 ? total : -1;
    }
    total += static_cast<long>(range.iov_len);
  }
  return total;
}

long around_mprotect(uint64_t address, uint64_t length, int protection, int key, RealCall call) {
  const Range pages = pages_named(address, length);
  if (key > 0 ? MemoryLock::is_held_here() : !MemoryLock::is_needed_for(pages)) return call();
  const MemoryLock lock;
  if (key > 0) make_pages_private(lock, pages);
  DaemonHold hold;
  Eviction eviction(lock.table(), hold, (protection & PROT_WRITE) == 0 ? pages : Range{},
                    Loss::kAccess);
  const long result = call();
  if (result != 0) return result;
  eviction.commit();
  if (key > 0) lock.advised().add(pages);
  for (Span* span : lock.table().cut(pages)) {
    span->protection = protection & (kReadWrite | PROT_EXEC);
  }
  lock.table().join(pages);
  return 0;
}

}  // namespace urnic::provider
