#include "provider/mappings/forking.h"

#include <unistd.h>

#include "provider/mappings/wiped_pages.h"

namespace urnic::provider {
namespace {

Range stack_around(const void* frame) {
  constexpr uint64_t kMargin = 32 << 10;
  const auto address = reinterpret_cast<uintptr_t>(frame);
  return address < kMargin ? Range{} : pages_touched(address - kMargin, 2 * kMargin);
}

}  // namespace

ForkSnapshot::ForkSnapshot(const void* child_stack) {
  if (MemoryLock::has_moved_pages && lock_.table().spans_in_file() != 0)
    is_ready_ = take(child_stack);
  wiped_ = areas_to_wipe();
}

bool ForkSnapshot::take(const void* child_stack) {
  PageTable& table = lock_.table();
  table.find_moved_pages();
  Mover& mover = mover_.emplace(lock_);
  // The child runs on these stacks before it has installed its copy of the pages.
  for (const void* stack : {child_stack, static_cast<const void*>(__builtin_frame_address(0))}) {
    for (Span* span : table.cut(stack_around(stack))) {
      if (span->is_moved()) mover.unshare(*span, abi::CopyReason::kStack);
    }
  }
  // A copy is a true snapshot only if nothing runs meanwhile. Otherwise the pages become private
  // for good, and the kernel takes the snapshot, unless that could cost the parent its I/O.
  if (!mover.is_paused() && !mover.may_have_io_in_flight()) {
    for (Span* span : table.moved_spans()) mover.unshare(*span, abi::CopyReason::kForked);
  }
  spans_ = table.moved_spans();
  uint64_t bytes = 0;
  for (const Span* span : spans_) bytes += span->pages.length();
  if (bytes == 0) return true;
  copies_ = map_aside(bytes, kReadWrite, MAP_NORESERVE);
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
  for (const Area& area : wiped_) {
    // The child lacks the area if the area also has MADV_DONTFORK.
    if (advise_pages(area.range, MADV_NORMAL) != 0) continue;
    map_over(area.range, area.protection, kAnonymous);
    advise_pages(area.range, MADV_WIPEONFORK);
  }
  lock_.start_new_table(has_own_descriptors);
}

ForkSnapshot::~ForkSnapshot() {
  if (!copies_.is_empty()) unmap_pages(copies_);
}

}  // namespace urnic::provider
