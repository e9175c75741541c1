#include "provider/memory/page_file.h"

#include <fcntl.h>
#include <sys/resource.h>

#include "provider/bare/bare_memory.h"

namespace urnic::provider {
namespace {

constexpr uint64_t kPageFileBytes = (uint64_t{1} << 63) - PageFile::kSlotBytes;

/// Writing past the limit on file size raises SIGXFSZ.
bool may_write_anywhere() {
  rlimit limit{};
  return bare_call(SYS_prlimit64, 0, RLIMIT_FSIZE, nullptr, &limit) == 0 &&
         limit.rlim_cur >= kPageFileBytes;
}

/// `call` is SYS_pread64 or SYS_pwrite64.
bool transfer_pages(long call, int fd, Range pages, uint64_t offset) {
  while (!pages.is_empty()) {
    const long count = bare_call(call, fd, pages.start, pages.length(), offset);
    if (count <= 0) return false;
    pages.start += count;
    offset += count;
  }
  return true;
}

/// The runs of pages that may hold something other than zeros.
BareVector<Range> touched_runs(const Area& area) {
  constexpr uint64_t kCheaperToCopy = 32 << 10;
  if (area.backing != Area::Backing::kAnonymous || area.range.length() <= kCheaperToCopy) {
    return {area.range};
  }
  const long fd =
      bare_call(SYS_openat, AT_FDCWD, "/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC);
  if (fd < 0) return {area.range};
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  const uint64_t page = page_size();
  BareVector<Range> runs;
  std::array<uint64_t, 512> entries{};
  for (uint64_t address = area.range.start; address < area.range.end;) {
    const size_t count = std::min(entries.size(), (area.range.end - address) / page);
    const auto size = static_cast<long>(count * sizeof(uint64_t));
    const bool is_known =
        bare_call(SYS_pread64, fd, entries.data(), size, address / page * sizeof(uint64_t)) == size;
    for (size_t i = 0; i < count; ++i, address += page) {
      if (is_known && (entries[i] & kPresentOrSwapped) == 0) continue;
      if (runs.empty() || runs.back().end != address) runs.push_back({address, address});
      runs.back().end += page;
    }
  }
  bare_call(SYS_close, fd);
  return runs;
}

}  // namespace

PageFile::PageFile() {
  if (!may_write_anywhere()) return;
  const long fd =
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the name is a literal.
      bare_call(SYS_memfd_create, kPageFileName.data(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) return;
  if (bare_call(SYS_ftruncate, fd, kPageFileBytes) != 0 ||
      bare_call(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    bare_call(SYS_close, fd);
    return;
  }
  fd_ = static_cast<int>(fd);
  identity_ = identity_of(fd_);
}

PageFile::~PageFile() {
  if (is_intact()) bare_call(SYS_close, fd_);
}

bool PageFile::is_intact() const { return fd_ >= 0 && identity_of(fd_) == identity_; }

std::optional<uint64_t> PageFile::new_slot() {
  if (next_slot_ == kPageFileBytes || !is_intact() || !may_write_anywhere()) return std::nullopt;
  return std::exchange(next_slot_, next_slot_ + kSlotBytes);
}

bool PageFile::move_in(const Area& pages, uint64_t offset) const {
  const BareVector<Range> runs = touched_runs(pages);
  const auto write = [&](Range run) {
    return transfer_pages(SYS_pwrite64, fd_, run, offset + (run.start - pages.range.start));
  };
  if (!std::ranges::all_of(runs, write) ||
      !map_over(pages.range, kReadWrite, MAP_SHARED, fd_, offset)) {
    free({offset, offset + pages.range.length()});
    return false;
  }
  // Populating whole runs is much cheaper than a fault for each page.
  for (const Range& run : runs) advise_pages(run, MADV_POPULATE_READ);
  return true;
}

template <typename Visit>
bool PageFile::for_each_written(Range offsets, Visit visit) const {
  while (!offsets.is_empty()) {
    const long start = bare_call(SYS_lseek, fd_, offsets.start, SEEK_DATA);
    if (start < 0) return start == -ENXIO;
    if (static_cast<uint64_t>(start) >= offsets.end) break;
    const uint64_t end = std::min(end_of_written(start), offsets.end);
    if (!visit(Range{static_cast<uint64_t>(start), end})) return false;
    offsets.start = end;
  }
  return true;
}

/// The kernel walks every page up to the hole, so the answer is kept for the next step of a move.
/// It may be stale, which only makes a hole be read as if it were written.
uint64_t PageFile::end_of_written(uint64_t start) const {
  if (start < last_written_.start || start >= last_written_.end) {
    const long end = bare_call(SYS_lseek, fd_, start, SEEK_HOLE);
    if (end < 0) return UINT64_MAX;
    last_written_ = {start, static_cast<uint64_t>(end)};
  }
  return last_written_.end;
}

bool PageFile::copy_out(Range pages, uint64_t offset, int protection, uint64_t to) const {
  if (is_intact()) {
    return for_each_written({offset, offset + pages.length()}, [&](Range written) {
      const Range target{to + (written.start - offset), to + (written.end - offset)};
      advise_pages(target, MADV_POPULATE_WRITE);
      return transfer_pages(SYS_pread64, fd_, target, written.start);
    });
  }
  return copy_pages(pages, protection, {to, to + pages.length()});
}

bool PageFile::replace_with_copy(Range pages, uint64_t offset, int protection) const {
  const Range copy = map_aside(pages.length());
  if (copy.is_empty()) return false;
  if (copy_out(pages, offset, protection, copy.start) && protect_pages(copy, protection) &&
      move_pages_to(copy, pages.start) == 0) {
    return true;
  }
  unmap_pages(copy);
  return false;
}

/// Memory that is mapped in place merges with its neighbours, so the move leaves no extra mapping.
bool PageFile::copy_in_place(Range pages, uint64_t offset) const {
  if (!map_over(pages, kReadWrite, kAnonymous)) return false;
  if (copy_out(pages, offset, kReadWrite, pages.start)) return true;
  map_over(pages, kReadWrite, MAP_SHARED, fd_, offset);
  return false;
}

/// Has the kernel copy the pages of a private mapping of the file.
bool PageFile::copy_on_write(Range pages, uint64_t offset) const {
  return for_each_written({offset, offset + pages.length()}, [&](Range written) {
    const uint64_t start = pages.start + (written.start - offset);
    return advise_pages({start, start + written.length()}, MADV_POPULATE_WRITE) == 0;
  });
}

bool PageFile::move_back(Range pages, uint64_t offset, int protection, bool is_alone) const {
  const bool is_locked = has_locked_pages(pages);
  bool is_copied = true;
  if (!is_alone && (protection & PROT_WRITE) != 0) {
    if (!is_intact() || !map_over(pages, protection, MAP_PRIVATE, fd_, offset)) return false;
    is_copied = copy_on_write(pages, offset);
  } else if (protection == kReadWrite && is_intact()) {
    if (!copy_in_place(pages, offset)) return false;
  } else if (!replace_with_copy(pages, offset, protection)) {
    return false;
  }
  if (is_locked) bare_call(SYS_mlock, pages.start, pages.length());
  if (is_copied) free({offset, offset + pages.length()});
  return true;
}

void PageFile::free(Range offsets) const {
  if (!is_intact()) return;
  bare_call(SYS_fallocate, fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offsets.start,
            offsets.length());
}

}  // namespace urnic::provider
