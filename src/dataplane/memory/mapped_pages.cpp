#include "dataplane/memory/mapped_pages.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>
#include <utility>

#include "dataplane/dpdk/race_notes.h"
#include "dataplane/memory/guarded_memory.h"

namespace urnic::dataplane {
namespace {

std::atomic<uint64_t> mappings_in_use = 0;
std::atomic<uint64_t> mapped_bytes_in_use = 0;
std::atomic<MappedPages*> released_pages = nullptr;

uint64_t round_up_to_page(uint64_t bytes, uint64_t page_bytes) {
  return (bytes + page_bytes - 1) / page_bytes * page_bytes;
}

}  // namespace

std::optional<MemoryFile> MemoryFile::examine(const abi::Fd& file) {
  struct stat status{};
  struct statfs filesystem{};
  // The seals come first: only memory files have them, and asking others anything might block.
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || ::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      ::fstatfs(file.get(), &filesystem) != 0) {
    return std::nullopt;
  }
  const auto size = static_cast<uint64_t>(status.st_size);
  // Even a sealed file of huge pages faults, where it has a hole and the pool is empty.
  if (filesystem.f_type == HUGETLBFS_MAGIC) {
    return MemoryFile{size, static_cast<uint64_t>(filesystem.f_bsize), false};
  }
  if (filesystem.f_type != TMPFS_MAGIC) return std::nullopt;
  return MemoryFile{size, static_cast<uint64_t>(::getpagesize()), (seals & F_SEAL_SHRINK) != 0};
}

std::optional<MemoryFile> MemoryFile::examine_dmabuf(const abi::Fd& file) {
  struct stat status{};
  struct statfs filesystem{};
  if (::fstatfs(file.get(), &filesystem) != 0 || filesystem.f_type != DMA_BUF_MAGIC ||
      ::fstat(file.get(), &status) != 0) {
    return std::nullopt;
  }
  return MemoryFile{static_cast<uint64_t>(status.st_size), static_cast<uint64_t>(::getpagesize()),
                    false, true};
}

bool MemoryFile::holds(uint64_t offset, uint64_t length) const {
  const uint64_t end = round_up_to_page(size, page_bytes);
  return length <= end && offset <= end - length;
}

uint64_t dependable_size(const abi::Fd& file) {
  const std::optional<MemoryFile> kind = MemoryFile::examine(file);
  return kind && kind->is_dependable ? kind->size : 0;
}

MappedPages::MappedPages(uint64_t length) : length_(length) {
  ++mappings_in_use;
  mapped_bytes_in_use += length_;
}

MappedPages::~MappedPages() {
  if (start_ != nullptr) ::munmap(start_, length_);
  --mappings_in_use;
  mapped_bytes_in_use -= length_;
}

void MappedPages::release(MappedPages* pages) {
  pages->next_released_ = released_pages.load();
  while (!released_pages.compare_exchange_weak(pages->next_released_, pages)) {
  }
}

void MappedPages::unmap_released() {
  for (MappedPages* next = released_pages.exchange(nullptr); next != nullptr;) {
    delete std::exchange(next, next->next_released_);
  }
}

std::shared_ptr<const MappedPages> MappedPages::map(const abi::Fd& file, const MemoryFile& kind,
                                                    uint64_t offset, uint64_t length) {
  const auto no_room = [] {
    errno = ENOMEM;
    return nullptr;
  };
  if (length > kMaxBytes) return no_room();
  const uint64_t lead = kind.is_mapped_from_start ? offset : offset % kind.page_bytes;
  const std::shared_ptr<MappedPages> pages(
      new MappedPages(round_up_to_page(lead + length, kind.page_bytes)), release);
  if (mappings_in_use > kMaxMappings || mapped_bytes_in_use > kMaxBytes) return no_room();

  // The daemon reserves no huge pages on a program's behalf.
  const auto map_for = [&](int protection) {
    return ::mmap(nullptr, pages->length_, protection, MAP_SHARED | MAP_NORESERVE, file.get(),
                  static_cast<off_t>(offset - lead));
  };
  void* start = map_for(PROT_READ | PROT_WRITE);
  if (start == MAP_FAILED && (errno == EACCES || errno == EPERM)) {
    pages->is_writable_ = false;
    start = map_for(PROT_READ);
  }
  if (start == MAP_FAILED) return nullptr;
  ::madvise(start, pages->length_, MADV_DONTDUMP);
  // As with a NIC, it is for the program to order the accesses of different QPs.
  note_ordered_elsewhere(start, pages->length_);
  pages->start_ = start;
  pages->memory_ = static_cast<uint8_t*>(start) + lead;
  if (!kind.is_dependable) pages->guard_ = &guarded_memory();
  return pages;
}

}  // namespace urnic::dataplane
