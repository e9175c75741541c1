// madvise and mprotect.

#include "provider/memory/eviction.h"
#include "provider/memory/mapping_changes.h"
#include "provider/memory/moves.h"

namespace urnic::provider {
namespace {

// Older headers lack these.
constexpr int kDontNeedLocked = 24;
constexpr int kGuardInstall = 102;

/// The kernel takes advice for what is mapped, and only then complains of holes.
bool has_taken_advice(long result) { return result == 0 || errno == ENOMEM; }

long around_dropping(const MemoryLock& lock, Range pages, Loss loss, RealCall call) {
  DaemonHold hold;
  Eviction eviction(lock.table(), hold, pages, loss);
  const long result = call();
  if (has_taken_advice(result)) eviction.commit();
  return result;
}

/// Takes pages out of the page file, for something that only private pages can have.
void make_pages_private(const MemoryLock& lock, Range pages) {
  lock.table().check_moved_pages(pages);
  Mover mover(lock);
  for (Span* span : lock.table().cut(pages)) {
    if (span->is_moved()) mover.unshare(*span, abi::CopyReason::kAdvice);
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

/// Only anonymous pages can be wiped on a fork.
void make_pages_anonymous(const MemoryLock& lock, Range pages) {
  if (!MemoryLock::has_moved_pages) return;
  BareVector<Area> left;
  for (AreaReader areas(pages); const Area* area = areas.next();) {
    if (is_left_in_file(*area)) left.push_back(area->within(pages));
  }
  Mover mover(lock);
  for (const Area& area : left) mover.make_anonymous(area);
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
      if (advice == MADV_WIPEONFORK) make_pages_anonymous(lock, pages);
      const long result = call();
      if (has_taken_advice(result)) lock.advised().add(pages);
      return result;
    }
    case MADV_FREE: return around_lazy_free(pages, call);
    case MADV_DONTNEED:
    case kDontNeedLocked:
    case kGuardInstall:
    case MADV_REMOVE: break;
    default: return call();
  }
  if (!MemoryLock::is_needed_for(pages)) return call();
  const MemoryLock lock;
  PageTable& table = lock.table();
  if (advice == MADV_REMOVE) {
    // The kernel would refuse it for the private pages that moved ones stand for.
    if (std::ranges::any_of(table.cut(pages), &Span::is_moved)) return errno = EINVAL, -1;
    return around_dropping(lock, pages, Loss::kFilePages, call);
  }
  if (advice == MADV_DONTNEED) {
    table.check_moved_pages(pages);
    return around_dropping(lock, pages, Loss::kPrivatePages, call);
  }
  make_pages_private(lock, pages);
  return around_dropping(lock, pages, Loss::kAllPrivatePages, call);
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
