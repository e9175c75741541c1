// Mapped mode in the daemon: the pages of one region, which its program has moved to a memfd.
#pragma once

#include <memory>

#include "abi/commands.h"
#include "abi/fd.h"
#include "transport/dma.h"

namespace urnic::dataplane {

/// The size of a program's file, if no access within that can fault or wait on the program: it is
/// a memfd of ordinary pages that cannot shrink. Otherwise 0.
uint64_t dependable_size(const abi::Fd& file);

/// Mapping and unmapping take time in proportion to the size, so neither is for an lcore.
class MappedPages {
 public:
  /// For all programs together. Past either, regions are reached by copying.
  static constexpr uint64_t kMaxMappings = 32768;
  static constexpr uint64_t kMaxBytes = uint64_t{1} << 44;

  /// Null if there is no room. Throws abi::Error unless the runs are whole pages of a dependable
  /// file.
  static std::unique_ptr<MappedPages> map(const abi::Fd& file, const abi::MovedPages& pages);

  MappedPages(const MappedPages&) = delete;
  MappedPages& operator=(const MappedPages&) = delete;
  ~MappedPages();

  [[nodiscard]] const transport::DirectRange& range() const { return range_; }

 private:
  MappedPages(uint64_t address, uint64_t length, uint32_t mappings);

  transport::DirectRange range_;
  uint32_t mappings_;
};

}  // namespace urnic::dataplane
