// munmap, and the calls that unmap as it does.

#include <sys/shm.h>

#include "provider/mappings/eviction.h"
#include "provider/mappings/mapping_changes.h"
#include "provider/memory/memory_lock.h"

namespace urnic::provider {
namespace {

long around_unmapping(Range pages, RealCall call) {
  if (!MemoryLock::is_needed_for(pages)) return call();
  const MemoryLock lock;
  DaemonHold hold;
  Eviction eviction(lock.table(), hold, pages, Loss::kAnyMapping);
  const long result = call();
  if (result != -1) {
    eviction.commit();
    lock.advised().remove(pages);
  }
  return result;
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
  return around_unmapping(pages_to_lose(address, length), call);
}

long around_mmap(uint64_t address, uint64_t length, int flags, RealCall call) {
  if ((flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) != MAP_FIXED) return call();
  return around_unmapping(pages_to_lose(address, length), call);
}

long around_brk(uint64_t new_break, RealCall call) {
  if (new_break == 0) return call();
  const auto old_break = static_cast<uint64_t>(bare_call(SYS_brk, 0));
  const Range pages{pages_touched(0, new_break).end, pages_touched(0, old_break).end};
  // A refused brk leaves the break where it was, and need not return an error.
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
  return around_unmapping(pages_to_lose(address, segment.shm_segsz), call);
}

long around_shmdt(uint64_t address, RealCall call) {
  if (address % page_size() != 0 || !MemoryLock::is_needed_for({address, UINT64_MAX}))
    return call();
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

}  // namespace urnic::provider
