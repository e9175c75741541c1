#include "provider/memory/forking.h"

#include <unistd.h>

namespace urnic::provider {

ForkSnapshot::ForkSnapshot() {
  if (MemoryLock::has_moved_pages && lock_.table().spans_in_file() != 0) is_ready_ = take();
}

bool ForkSnapshot::take() {
  PageTable& table = lock_.table();
  table.find_moved_pages();
  Mover& mover = mover_.emplace(lock_);
  // A copy is a true snapshot only if nothing runs meanwhile. Otherwise the pages become private
  // for good, and the kernel takes the snapshot. That would part them from a device that has them.
  for (Span* span : table.moved_spans()) {
    const bool is_still = mover.is_paused() || mover.has_kernel_access();
    if (!is_still || mover.is_in_use(span->pages)) mover.unshare(*span, abi::CopyReason::kForked);
  }
  spans_ = table.moved_spans();
  uint64_t bytes = 0;
  for (const Span* span : spans_) bytes += span->pages.length();
  if (bytes == 0) return true;
  copies_ = map_aside(bytes);
  if (copies_.is_empty()) return false;
  uint64_t copy = copies_.start;
  for (const Span* span : spans_) {
    if (!table.file().copy_out(span->pages, span->offset, span->protection, copy)) return false;
    copy += span->pages.length();
  }
  return true;
}

void ForkSnapshot::install(bool has_own_descriptors) {
  for (const Span* span : spans_) {
    const Range copy{copies_.start, copies_.start + span->pages.length()};
    copies_.start = copy.end;
    if (move_pages_to(copy, span->pages.start) == 0 &&
        (span->protection == kReadWrite || protect_pages(span->pages, span->protection))) {
      continue;
    }
    constexpr std::string_view kMessage =
        "urnic: a forked child cannot map its own copy of registered memory, and ends; raise "
        "vm.max_map_count, or use posix_spawn()\n";
    bare_call(SYS_write, STDERR_FILENO, kMessage.data(), kMessage.size());
    ::_exit(127);
  }
  lock_.start_new_table(has_own_descriptors);
}

ForkSnapshot::~ForkSnapshot() {
  if (!copies_.is_empty()) unmap_pages(copies_);
}

}  // namespace urnic::provider
