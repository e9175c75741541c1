// The daemon's mappings of the files that programs' shared extents are in.
#pragma once

#include <memory>
#include <optional>

#include "abi/fd.h"
#include "transport/memory/address_space.h"

namespace urnic::dataplane {

/// A regular file on tmpfs or hugetlbfs. An access to such a file never waits for another process.
struct MemoryFile {
  /// Empty for any other file, or none. It makes no call that such a file could block.
  static std::optional<MemoryFile> examine(const abi::Fd& file);

  /// Empty unless it is a dma-buf, which the daemon maps only if a program registers it as one. The
  /// kernel cannot copy from most of them, and their driver may make an access wait.
  static std::optional<MemoryFile> examine_dmabuf(const abi::Fd& file);

  /// Whether the bytes lie in the file's pages. The last page counts whole.
  [[nodiscard]] bool holds(uint64_t offset, uint64_t length) const;

  uint64_t size;
  uint64_t page_bytes;
  /// No access can fault: it is a memfd of ordinary pages that cannot shrink.
  bool is_dependable;
  /// DRM's drivers ignore the offset of a mapping of a dma-buf, so one must start at byte 0.
  bool is_mapped_from_start = false;
};

/// The size of a program's file if that is dependable, and otherwise 0.
uint64_t dependable_size(const abi::Fd& file);

/// Mapping and unmapping take time in proportion to the size, so neither is for an lcore. An lcore
/// may drop the last reference, though: the pages then stay mapped until unmap_released().
class MappedPages {
 public:
  /// For all programs together. Past either, regions are reached by copying.
  static constexpr uint64_t kMaxMappings = 32768;
  static constexpr uint64_t kMaxBytes = uint64_t{1} << 44;

  /// Maps the pages of those bytes, which the file must hold, for writing too if the file allows
  /// it. Null on failure, with errno set to ENOMEM if there is no room.
  static std::shared_ptr<const MappedPages> map(const abi::Fd& file, const MemoryFile& kind,
                                                uint64_t offset, uint64_t length);
  static void unmap_released();

  MappedPages(const MappedPages&) = delete;
  MappedPages& operator=(const MappedPages&) = delete;

  /// Where the first of the bytes is.
  [[nodiscard]] uint8_t* memory() const { return memory_; }
  [[nodiscard]] bool is_writable() const { return is_writable_; }
  /// What every access must go through. Null if the file is dependable.
  [[nodiscard]] transport::AddressSpace* guard() const { return guard_; }

 private:
  explicit MappedPages(uint64_t length);
  ~MappedPages();
  static void release(MappedPages* pages);

  void* start_ = nullptr;
  uint64_t length_;
  uint8_t* memory_ = nullptr;
  bool is_writable_ = true;
  transport::AddressSpace* guard_ = nullptr;
  MappedPages* next_released_ = nullptr;
};

}  // namespace urnic::dataplane
