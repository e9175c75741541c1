#include "provider/memory/moves.h"

#include "provider/bare/kernel_access.h"
#include "provider/memory/daemon_view.h"
#include "provider/tools/marks.h"

namespace urnic::provider {
namespace {

using abi::CopyReason;

/// Linux allows a process 65,530 mappings by default, and each of ours may split another in two.
constexpr size_t kMaxSpansInFile = 8192;

}  // namespace

Span span_in_place(const Area& area, CopyReason reason) {
  return {area.range, area.is_shared ? Span::Backing::kSharedMapping : Span::Backing::kPrivate,
          Span::Place::kProgram, reason, area.protection};
}

bool Mover::has_kernel_access() {
  if (!has_kernel_access_) has_kernel_access_ = kernel_may_use_pages(table_.mapped_file_bytes());
  return *has_kernel_access_;
}

bool Mover::may_have_io_in_flight() {
  return has_kernel_access() || (!is_paused() && has_direct_io_descriptor());
}

std::optional<CopyReason> Mover::unfit_for_moving(const Area& area) const {
  if (area.is_shared) return CopyReason::kSharedMapping;
  if (area.backing == Area::Backing::kStack) return CopyReason::kStack;
  if (area.backing == Area::Backing::kHugePages) return CopyReason::kHugePages;
  if (area.backing == Area::Backing::kOther) return CopyReason::kPrivateFile;
  if (area.protection != kReadWrite) return CopyReason::kProtection;
  // Valgrind takes any new mapping for accessible and initialised, whatever it knew of the bytes.
  if (tools::is_under_valgrind()) return CopyReason::kAdvice;
  if (has_locked_pages(area.range)) return CopyReason::kLocked;
  if (table_.spans_in_file() >= kMaxSpansInFile) return CopyReason::kLimit;
  return std::nullopt;
}

std::optional<CopyReason> Mover::unsafe_to_move() {
  if (!is_paused()) return CopyReason::kThreadsRunning;
  if (has_kernel_access() || !locks_out_transfers()) return CopyReason::kKernelAccess;
  return std::nullopt;
}

void Mover::add_copied(const Area& area, CopyReason reason) {
  if (!area.range.is_empty()) table_.add(span_in_place(area, reason));
}

void Mover::add_spans(const Area& area) {
  if (const auto reason = unfit_for_moving(area)) return add_copied(area, *reason);
  uint64_t next = area.range.start;
  for (const Range& advised : lock_.advised().overlapping(area.range)) {
    add_unadvised_spans(area.within({next, advised.start}));
    add_copied(area.within(advised), CopyReason::kAdvice);
    next = advised.end;
  }
  add_unadvised_spans(area.within({next, UINT64_MAX}));
}

void Mover::add_unadvised_spans(const Area& area) {
  if (area.range.is_empty()) return;
  if (const auto reason = unsafe_to_move()) return add_copied(area, *reason);
  // Halving finds the few pages that are in use, so that they do not keep the others from moving.
  BareVector<Range> undecided{area.range};
  Range free{area.range.start, area.range.start};
  while (!undecided.empty()) {
    const Range pages = undecided.back();
    undecided.pop_back();
    if (!is_in_use(pages)) {
      free.end = pages.end;
    } else if (pages.length() == page_size()) {
      move_in(area.within(free));
      add_copied(area.within(pages), CopyReason::kStack);
      free = {pages.end, pages.end};
    } else {
      const uint64_t middle = pages_touched(pages.start + pages.length() / 2, 0).start;
      undecided.insert(undecided.end(), {{middle, pages.end}, {pages.start, middle}});
    }
  }
  move_in(area.within(free));
  table_.join(area.range);
}

void Mover::move_in(const Area& area) {
  if (area.range.is_empty()) return;
  const std::optional<uint64_t> slot = table_.file().new_slot();
  if (!slot) return add_copied(area, CopyReason::kNoPageFile);
  const KeptWatched kept(area.range);
  MemoryLock::has_moved_pages = true;
  // The other half of the slot is for an area that grows.
  const Range movable = area.range.within({0, area.range.start + PageFile::kSlotBytes / 2});
  Range moved{movable.start, movable.start};
  while (moved.end < movable.end) {
    const Area step = area.within(movable.within({moved.end, moved.end + PageFile::kStepBytes}));
    DaemonHold hold;
    hold.add_on_demand(table_);
    if (!table_.file().move_in(step, *slot + moved.length())) break;
    moved.end = step.range.end;
  }
  if (!moved.is_empty()) {
    table_.add({moved, Span::Backing::kPageFile, Span::Place::kProgram, CopyReason::kLimit,
                kReadWrite, *slot});
  }
  add_copied(area.within({moved.end, UINT64_MAX}), CopyReason::kLimit);
}

void Mover::give_back(Span& span) {
  if (unsafe_to_move() || is_in_use(span.pages)) {
    table_.leave_waiting(span.pages);
  } else if (lock_.advised().overlapping(span.pages).empty()) {
    unshare(span, CopyReason::kLimit);
  }
}

bool Mover::unshare(Span& span, CopyReason reason) {
  const bool is_alone = locks_out_transfers() && is_paused() && !is_in_use(span.pages);
  const PageFile& file = table_.file();
  for (Span* step = &span; step != nullptr;) {
    Span* rest = table_.split(*step, PageFile::kStepBytes);
    DaemonHold hold;
    hold.add_users(*step);
    hold.add_on_demand(table_);
    if (!file.move_back(step->pages, step->offset, step->protection, is_alone)) return false;
    table_.make_private(*step, reason);
    send_extents(*step);
    table_.remove_if_unused(*step);
    step = rest;
  }
  return true;
}

}  // namespace urnic::provider
