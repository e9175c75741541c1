#include "provider/memory/mapping_changes.h"

#include <sys/shm.h>

#include "provider/memory/eviction.h"
#include "provider/memory/moves.h"

namespace urnic::provider {
namespace {

using Loss = Eviction::Loss;

// Older headers lack these.
constexpr int kDontNeedLocked = 24;
constexpr int kGuardInstall = 102;

/// Empty for an address that the kernel will refuse.
Range pages_named(uint64_t address, uint64_t length) {
  return address % page_size() == 0 ? pages_touched(address, length) : Range{};
}

bool concerns_shim(Range pages) {
  return watched_addresses.may_overlap(pages) && !MemoryLock::is_held_here();
}

long around_unmapping(Range pages, RealCall call) {
  if (!concerns_shim(pages)) return call();
  const MemoryLock lock;
  DaemonHold hold;
  Eviction eviction(lock.table(), hold, pages, Loss::kMapping);
  const long result = call();
  if (result != -1) {
    eviction.commit();
    lock.advised().remove(pages);
  }
  return result;
}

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

/// The addresses of the System V segment that is attached at `address`.
BareVector<Range> segment_at(uint64_t address) {
  BareVector<Range> parts;
  uint64_t inode = 0;
  AreaReader areas({address, UINT64_MAX});
  while (const Area* area = areas.next()) {
    if (!area->name.starts_with("/SYSV") || area->offset != area->range.start - address) continue;
    if (parts.empty()) inode = area->inode;
    if (area->inode == inode) parts.push_back(area->range);
  }
  return parts;
}

}  // namespace

long around_munmap(uint64_t address, uint64_t length, RealCall call) {
  return around_unmapping(pages_named(address, length), call);
}

long around_mmap(uint64_t address, uint64_t length, int flags, RealCall call) {
  if ((flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) != MAP_FIXED) return call();
  return around_unmapping(pages_named(address, length), call);
}

long around_brk(uint64_t new_break, RealCall call) {
  if (new_break == 0) return call();
  const auto old_break = static_cast<uint64_t>(bare_call(SYS_brk, 0));
  const Range pages{pages_touched(0, new_break).end, pages_touched(0, old_break).end};
  // A refusal leaves the break where it was, and need not say so.
  long result = 0;
  around_unmapping(pages, [&] {
    result = call();
    return pages.is_empty() || static_cast<uint64_t>(bare_call(SYS_brk, 0)) < old_break ? 0 : -1;
  });
  return result;
}

long around_sbrk(long increment, RealCall call) {
  return increment >= 0 ? call() : around_brk(bare_call(SYS_brk, 0) + increment, call);
}

long around_shmat(int id, uint64_t address, int flags, RealCall call) {
  shmid_ds segment{};
  if ((flags & SHM_REMAP) == 0 || bare_call(SYS_shmctl, id, IPC_STAT, &segment) != 0) return call();
  if ((flags & SHM_RND) != 0) address -= address % SHMLBA;
  return around_unmapping(pages_named(address, segment.shm_segsz), call);
}

long around_shmdt(uint64_t address, RealCall call) {
  if (address % page_size() != 0 || !concerns_shim({address, UINT64_MAX})) return call();
  const MemoryLock lock;
  DaemonHold hold;
  BareVector<Range> parts = segment_at(address);
  BareVector<Eviction*> evictions;
  for (const Range& pages : parts) {
    evictions.push_back(bare_new<Eviction>(lock.table(), hold, pages, Loss::kMapping));
  }
  if (parts.empty()) {  // as it is without /proc
    evictions.push_back(
        bare_new<Eviction>(lock.table(), hold, Range{address, UINT64_MAX}, Loss::kAccess));
  }
  const long result = call();
  for (Eviction* eviction : evictions) {
    if (result == 0) eviction->commit();
  }
  for (Eviction* eviction : evictions) bare_delete(eviction);
  if (result == 0) {
    for (const Range& pages : parts) lock.advised().remove(pages);
  }
  return result;
}

long around_madvise(uint64_t address, uint64_t length, int advice, RealCall call) {
  const Range pages = pages_named(address, length);
  switch (advice) {
    case MADV_DONTFORK:
    case MADV_WIPEONFORK:
    case MADV_DONTDUMP: {
      if (MemoryLock::is_held_here()) return call();
      const MemoryLock lock;
      make_pages_private(lock, pages);
      const long result = call();
      if (has_taken_advice(result)) lock.advised().add(pages);
      return result;
    }
    case MADV_DONTNEED:
    case kDontNeedLocked:
    case kGuardInstall:
    case MADV_FREE:
    case MADV_REMOVE: break;
    default: return call();
  }
  if (!concerns_shim(pages)) return call();
  const MemoryLock lock;
  PageTable& table = lock.table();
  if (advice == MADV_FREE) return free_lazily(lock, pages, call);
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
  if (key > 0 ? MemoryLock::is_held_here() : !concerns_shim(pages)) return call();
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
