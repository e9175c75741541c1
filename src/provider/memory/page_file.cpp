#include "provider/memory/page_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <span>

#include "provider/daemon/guards.h"

namespace urnic::provider {
namespace {

constexpr uint64_t kPageFileBytes = (uint64_t{1} << 63) - PageFile::kSlotBytes;
/// How much memory exists twice during a move.
constexpr uint64_t kMoveStepBytes = uint64_t{16} << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

bool map_over(Range pages, long protection, long flags, long fd = -1, uint64_t offset = 0) {
  return ::syscall(SYS_mmap, pages.start, pages.length(), protection, flags | MAP_FIXED, fd,
                   offset) != -1;
}

/// Empty if there is no room.
Range map_anywhere(uint64_t length) {
  const long start = ::syscall(SYS_mmap, 0L, length, long{kReadWrite}, long{kAnonymous}, -1L, 0L);
  return start == -1 ? Range{} : Range{static_cast<uint64_t>(start), start + length};
}

bool set_protection(Range pages, long protection) {
  return ::syscall(SYS_mprotect, pages.start, pages.length(), protection) == 0;
}

/// `call` is SYS_pread64 or SYS_pwrite64.
bool transfer_pages(long call, int fd, Range pages, uint64_t offset) {
  while (!pages.is_empty()) {
    const long count = ::syscall(call, fd, pages.start, pages.length(), offset);
    if (count <= 0) return false;
    pages.start += count;
    offset += count;
  }
  return true;
}

/// Copies an area to anonymous memory: from the file, or with no `fd` from where it is mapped.
bool copy_area(const Area& area, int fd, uint64_t to) {
  if (fd >= 0) return transfer_pages(SYS_pread64, fd, {to, to + area.range.length()}, area.offset);
  const bool readable = (area.protection & PROT_READ) != 0;
  if (!readable && !set_protection(area.range, PROT_READ)) return false;
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(area.range.start),
              area.range.length());
  return readable || set_protection(area.range, area.protection);
}

bool replace_area(const Area& area, uint64_t copy) {
  const uint64_t length = area.range.length();
  return ::syscall(SYS_mremap, copy, length, length, long{MREMAP_MAYMOVE | MREMAP_FIXED},
                   area.range.start) != -1 &&
         set_protection(area.range, area.protection);
}

struct statx status_of(int fd, const char* path) {
  struct statx status {};
  ::syscall(SYS_statx, fd, path, AT_EMPTY_PATH, STATX_INO | STATX_NLINK | STATX_SIZE, &status);
  return status;
}

/// The folder has a link for each thread, and two more.
bool is_only_thread() { return status_of(AT_FDCWD, "/proc/self/task").stx_nlink == 3; }

bool holds_our_stack(Range pages) {
  // The frames of what this file calls lie just below.
  constexpr uint64_t kMargin = 2048;
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  return !pages.within({frame - kMargin, frame + kMargin}).is_empty();
}

/// The parts of those areas that map these offsets of the file.
std::vector<Area> parts_backed_by(const PageFile& file, Range offsets,
                                  const std::vector<Area>& areas) {
  std::vector<Area> parts;
  for (const Area& area : areas) {
    const Range common = area.offsets().within(offsets);
    if (!file.backs(area) || common.is_empty()) continue;
    const uint64_t start = area.range.start + (common.start - area.offset);
    parts.push_back(area.within({start, start + common.length()}));
  }
  return parts;
}

uint64_t list_bytes(size_t areas) {
  const uint64_t page = ::getpagesize();
  return (areas * sizeof(Area) / page + 1) * page;
}

}  // namespace

PageFile::PageFile() {
  // Growing a file past this limit raises SIGXFSZ.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < kPageFileBytes) return;
  const int fd = ::memfd_create(kPageFileName.data(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (::syscall(SYS_ftruncate, fd, kPageFileBytes) != 0 ||
      ::syscall(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    ::syscall(SYS_close, fd);
    return;
  }
  fd_ = fd;
  inode_ = status_of(fd, "").stx_ino;
}

PageFile::~PageFile() {
  if (is_intact()) ::syscall(SYS_close, fd_);
}

bool PageFile::is_intact() const {
  const struct statx status = status_of(fd_, "");
  return status.stx_ino == inode_ && status.stx_size == kPageFileBytes;
}

bool PageFile::can_take(const Area& area) {
  // This fails for locked pages, whose lock a move would lose, and does nothing to the others.
  const auto is_unlocked = [&] {
    return ::syscall(SYS_msync, area.range.start, area.range.length(), MS_INVALIDATE) == 0;
  };
  return (area.backing == Area::Backing::kAnonymous || area.backing == Area::Backing::kPageFile) &&
         !area.is_shared && area.protection == kReadWrite && !holds_our_stack(area.range) &&
         is_unlocked();
}

Area PageFile::take(Range pages) {
  Area moved{{pages.start, pages.start}, next_slot_, inode_, kReadWrite, true,
             Area::Backing::kPageFile};
  if (next_slot_ == kPageFileBytes) return moved;
  next_slot_ += kSlotBytes;
  pages.end = std::min(pages.end, pages.start + kSlotBytes / 2);
  // A handler's stores could fall between a copy and the mapping that replaces its source.
  const SignalsHeld held;
  while (moved.range.end < pages.end) {
    const Range step = pages.within({moved.range.end, moved.range.end + kMoveStepBytes});
    const uint64_t offset = moved.offsets().end;
    if (!transfer_pages(SYS_pwrite64, fd_, step, offset) ||
        !map_over(step, kReadWrite, MAP_SHARED | MAP_POPULATE, fd_, offset)) {
      free({offset, next_slot_});
      break;
    }
    moved.range.end = step.end;
  }
  return moved;
}

void PageFile::give_back(Range offsets, uint64_t address, bool to_end_of_slot) {
  const uint64_t length = offsets.length();
  std::optional<std::vector<Area>> areas = areas_in({address, address + length});
  if (!areas) return;
  uint64_t found = 0;
  for (const Area& part : parts_backed_by(*this, offsets, *areas)) found += part.range.length();
  // The rest is unmapped, or mremap() has taken it elsewhere.
  if (found != length) areas = all_areas();
  if (!areas) return;
  if (to_end_of_slot) offsets.end = end_of_slot(offsets.start);
  bool unused = true;
  for (const Area& part : parts_backed_by(*this, offsets, *areas)) unused &= make_private(part);
  if (unused) free(offsets);
}

/// True if the area no longer needs the file's pages. It comes by value, as the heap may be in it.
bool PageFile::make_private(Area area) const {
  const SignalsHeld held;
  const Range pages = area.range;
  const int fd = fd_;
  if (!is_intact()) {
    const Range copy = holds_our_stack(pages) ? Range{} : map_anywhere(pages.length());
    return !copy.is_empty() && copy_area(area, -1, copy.start) && replace_area(area, copy.start);
  }
  if (is_only_thread() && !holds_our_stack(pages)) {
    // Mapped in place, it merges with its neighbours, and leaves no trace.
    if (!map_over(pages, kReadWrite, kAnonymous)) return false;
    if (copy_area(area, fd, pages.start)) return set_protection(pages, area.protection);
    map_over(pages, area.protection, MAP_SHARED, fd, area.offset);
    return false;
  }
  // The program may have freed the range, and another thread be using it. A private mapping of the
  // same pages loses no store, and then the kernel does the copying.
  if (!map_over(pages, area.protection | kReadWrite, MAP_PRIVATE, fd, area.offset)) return false;
  const bool copied = ::syscall(SYS_madvise, pages.start, pages.length(), MADV_POPULATE_WRITE) == 0;
  if (area.protection != kReadWrite) set_protection(pages, area.protection);
  return copied;
}

void PageFile::free(Range offsets) const {
  if (!is_intact()) return;
  ::syscall(SYS_fallocate, fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offsets.start,
            offsets.length());
}

void PageSnapshot::take(const PageFile& file) {
  failed_ = true;
  {
    std::optional<std::vector<Area>> areas = all_areas();
    if (!areas) return;
    std::erase_if(*areas, [&](const Area& area) { return !file.backs(area); });
    uint64_t bytes = list_bytes(areas->size());
    for (const Area& area : *areas) bytes += area.range.length();
    block_ = map_anywhere(bytes);
    if (block_.is_empty()) return;
    count_ = areas->size();
    std::ranges::copy(*areas, reinterpret_cast<Area*>(block_.start));
  }
  const int fd = file.is_intact() ? file.fd() : -1;
  uint64_t copy = block_.start + list_bytes(count_);
  for (const Area& area : std::span(reinterpret_cast<const Area*>(block_.start), count_)) {
    if (!copy_area(area, fd, copy)) return;
    copy += area.range.length();
  }
  failed_ = false;
}

bool PageSnapshot::install() const {
  if (failed_) return false;
  uint64_t copy = block_.start + list_bytes(count_);
  for (const Area& area : std::span(reinterpret_cast<const Area*>(block_.start), count_)) {
    if (!replace_area(area, copy)) return false;
    copy += area.range.length();
  }
  return true;
}

void PageSnapshot::discard() {
  if (!block_.is_empty()) ::syscall(SYS_munmap, block_.start, block_.length());
  *this = {};
}

}  // namespace urnic::provider
