#include "provider/mappings/eviction.h"

#include "provider/mappings/page_observer.h"

namespace urnic::provider {
namespace {

/// Maps shared pages a second time.
bool duplicate_pages(Range pages, uint64_t to) {
  return bare_call(SYS_mremap, pages.start, 0, pages.length(), MREMAP_MAYMOVE | MREMAP_FIXED, to) >=
         0;
}

}  // namespace

Eviction::Eviction(PageTable& table, DaemonHold& hold, Range pages, Loss loss)
    : table_(table), pages_(pages), loss_(loss) {
  if (page_observer != nullptr) page_observer->will_change(pages);
  BareVector<Span*> unsaved;
  for (Span* span : table_.cut(pages)) {
    if (!affects(*span)) continue;
    if (loss_ == Loss::kFilePages) {
      hold.add_users(*span);
    } else if (span->is_copied()) {
      hold.add_copiers(*span);
    } else {
      saved_.push_back({span});
      continue;
    }
    unsaved.push_back(span);
  }
  for (Span* span : unsaved) save(*span);
}

bool Eviction::affects(const Span& span) const {
  const bool is_shared = span.backing == Span::Backing::kSharedMapping;
  switch (loss_) {
    case Loss::kMapping:
    case Loss::kAnyMapping: return true;
    case Loss::kPrivatePages: return !is_shared && !has_locked_pages(span.pages);
    case Loss::kAllPrivatePages: return span.backing == Span::Backing::kPrivate;
    case Loss::kFilePages: return is_shared;
    // Without /proc, only the attempt to map pages twice shows whether they are shared.
    case Loss::kAccess:
      return (is_shared || span.reason == abi::CopyReason::kNoPageFile) && span.is_copied();
  }
  return true;
}

void Eviction::save(Span& span) {
  BareVector<Span*> unsaved{&span};
  while (!unsaved.empty()) {
    Saved saved{unsaved.back()};
    unsaved.pop_back();
    const Range pages = saved.span->pages;
    saved.aside = map_aside(pages.length(), PROT_NONE);
    bool is_kept = false;
    if (saved.aside.is_empty() || (loss_ != Loss::kAccess && saved.aside.overlaps(pages_))) {
      // There is no room to keep the span's pages.
    } else if (loss_ == Loss::kFilePages) {
      is_kept = copy_pages(pages, saved.span->protection, saved.aside);
    } else if (loss_ == Loss::kAccess || span.backing != Span::Backing::kPrivate) {
      is_kept = duplicate_pages(pages, saved.aside.start);
    } else if (const long error = move_pages_to(pages, saved.aside.start, MREMAP_DONTUNMAP);
               error == -EFAULT && pages.length() > page_size()) {
      // The pages lie in several areas.
      unmap_pages(saved.aside);
      const uint64_t half = pages_touched(pages.length() / 2, 0).start;
      unsaved.insert(unsaved.end(), {table_.split(*saved.span, half), saved.span});
      continue;
    } else {
      saved.is_taken = error == 0;
      is_kept = saved.is_taken || copy_pages(pages, saved.span->protection, saved.aside);
    }
    if (!is_kept && !saved.aside.is_empty()) unmap_pages(std::exchange(saved.aside, {}));
    if (!is_kept && loss_ == Loss::kAnyMapping && span.backing == Span::Backing::kSharedMapping) {
      saved.aside = huge_pages_.keep(*saved.span);
      saved.is_rescued = true;
    }
    saved_.push_back(saved);
  }
}

Eviction::~Eviction() {
  for (const Saved& saved : saved_) {
    if (saved.is_taken) {
      move_pages_to(saved.aside, saved.address);
    } else if (!saved.aside.is_empty() && !saved.is_rescued) {
      unmap_pages(saved.aside);
    }
  }
  table_.join(pages_);
}

void Eviction::commit() {
  for (const Saved& saved : saved_) {
    Span& span = *saved.span;
    // The kernel drops nothing from a shared mapping, which is what moved pages are.
    if (loss_ == Loss::kPrivatePages && span.is_moved() &&
        !map_over(span.pages, span.protection, kAnonymous)) {
      if (!saved.aside.is_empty()) unmap_pages(saved.aside);
      continue;
    }
    if (page_observer != nullptr && loss_ != Loss::kAccess) page_observer->lost(span.pages);
    if (saved.aside.is_empty()) {
      if (loss_ == Loss::kAccess) continue;
      table_.relocate(span, Span::Place::kNowhere);
    } else {
      if (protect_pages(saved.aside, kReadWrite) || protect_pages(saved.aside, PROT_READ)) {
        span.protection = kReadWrite;
      }
      advise_pages(saved.aside, MADV_DONTFORK);
      table_.relocate(span, Span::Place::kAside, saved.aside.start);
    }
    span.reason = abi::CopyReason::kUnmapped;
    if (loss_ == Loss::kFilePages) table_.make_private(span, span.reason);
    send_extents(span);
    table_.remove_if_unused(span);
  }
  saved_.clear();
  huge_pages_.commit(table_);
}

}  // namespace urnic::provider
