// Registered blocks that the program has freed, and that the allocator has not yet been given.
// While a block is here, any use of a key for it is wrong, and corrupts nothing. Once it could be
// allocated again, such a use may be that of a registration cache, which is right.
#pragma once

#include <list>
#include <optional>

#include "provider/check/memory/regions.h"

namespace urnic::provider::check {

class Quarantine {
 public:
  static constexpr size_t kMaxBlocks = 4096;
  /// The newest block is kept whatever its size.
  static constexpr uint64_t kMaxBytes = 64 << 20;

  struct Block {
    Range bytes;
    void (*free_now)(void*);
  };

  Quarantine(RegionTable& regions, std::pmr::memory_resource* heap)
      : regions_(regions), kept_(heap), due_(heap) {}

  void add(const Block& block);
  /// Lets go of the blocks within `bytes` that no region pins any more.
  void release_unpinned(Range bytes);
  /// The next block that the caller is to free, once it has let go of the checker's lock.
  std::optional<Block> take_due();

 private:
  struct Kept : IndexedRange {
    explicit Kept(const Block& block) : IndexedRange(block.bytes), free_now(block.free_now) {}

    void (*free_now)(void*);
    std::pmr::list<Kept>::iterator position;
  };

  void release(Kept& block);

  RegionTable& regions_;
  RangeIndex<Kept> by_address_;
  std::pmr::list<Kept> kept_;  ///< the oldest first
  uint64_t kept_bytes_ = 0;
  std::pmr::vector<Block> due_;
};

}  // namespace urnic::provider::check
