#include "dataplane/mapped_pages.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>

namespace urnic::dataplane {
namespace {

std::atomic<uint64_t> mappings_in_use = 0;
std::atomic<uint64_t> mapped_bytes_in_use = 0;

uint64_t checked_length(const abi::MovedPages& pages, uint64_t file_size) {
  const auto refusal = [] {
    return abi::Error(EINVAL, "a region's pages must be whole pages of a memfd that cannot shrink");
  };
  if (pages.count == 0 || pages.count > pages.runs.size()) throw refusal();
  uint64_t total = 0;
  for (const abi::MovedPages::Run& run : std::span(pages.runs).first(pages.count)) {
    if ((run.offset | run.length) % ::getpagesize() != 0 || run.length == 0 ||
        run.length > std::min(file_size, MappedPages::kMaxBytes) ||
        run.offset > file_size - run.length) {
      throw refusal();
    }
    total += run.length;
  }
  return total;
}

}  // namespace

uint64_t dependable_size(const abi::Fd& file) {
  struct stat status {};
  struct statfs filesystem {};
  // The seals come first: only memory files have them, and asking others anything might block.
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      ::fstatfs(file.get(), &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC) {
    return 0;
  }
  return status.st_size;
}

MappedPages::MappedPages(uint64_t address, uint64_t length, uint32_t mappings)
    : range_{nullptr, address, length}, mappings_(mappings) {
  mappings_in_use += mappings_;
  mapped_bytes_in_use += length;
}

MappedPages::~MappedPages() {
  if (range_.memory != nullptr) ::munmap(range_.memory, range_.length);
  mappings_in_use -= mappings_;
  mapped_bytes_in_use -= range_.length;
}

std::unique_ptr<MappedPages> MappedPages::map(const abi::Fd& file, const abi::MovedPages& pages) {
  const uint64_t length = checked_length(pages, dependable_size(file));
  std::unique_ptr<MappedPages> mapped(new MappedPages(pages.address, length, pages.count));
  if (mappings_in_use > kMaxMappings || mapped_bytes_in_use > kMaxBytes) return nullptr;

  void* const start = ::mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  uint8_t* next = mapped->range_.memory = static_cast<uint8_t*>(start);
  for (const abi::MovedPages::Run& run : std::span(pages.runs).first(pages.count)) {
    if (::mmap(next, run.length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(),
               static_cast<off_t>(run.offset)) == MAP_FAILED) {
      return nullptr;
    }
    next += run.length;
  }
  ::madvise(start, length, MADV_DONTDUMP);
  return mapped;
}

}  // namespace urnic::dataplane
