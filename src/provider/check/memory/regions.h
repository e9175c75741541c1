// The process's regions, and the parts of them that the program has freed or unmapped.
#pragma once

#include <boost/intrusive/list.hpp>
#include <map>

#include "provider/check/device.h"
#include "provider/check/findings/findings.h"
#include "provider/check/memory/range_index.h"
#include "provider/verbs/memory/regions.h"

namespace urnic::provider::check {

/// Bytes of a region that are no longer the program's.
struct LostBytes {
  enum class Cause : uint8_t { kFreed, kUnmapped };

  [[nodiscard]] const char* verb() const { return cause == Cause::kFreed ? "freed" : "unmapped"; }
  [[nodiscard]] Place place() const {
    return {cause == Cause::kFreed ? "the memory was freed" : "the memory was unmapped", stack};
  }

  Range bytes;
  Cause cause;
  const Stack* stack;
  uint32_t peer_finding = abi::Finding::kNone;  ///< where the daemon counts peers' accesses
};

/// The base of what uses a region's key.
using RegionUser =
    boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>,
                                     boost::intrusive::tag<struct Region>>;

/// Its `bytes` are the addresses that were registered.
struct Region : IndexedRange {
  Region(Device& device, const Mr& mr, const Stack* stack, std::pmr::memory_resource* heap);

  /// The program's addresses for those that a request gives. Empty unless the region is the
  /// program's own memory, and covers them.
  [[nodiscard]] Range resolve(uint64_t address, uint64_t length) const;
  [[nodiscard]] const LostBytes* find_lost(Range range) const;
  [[nodiscard]] bool is_on_demand() const { return (access & IBV_ACCESS_ON_DEMAND) != 0; }
  [[nodiscard]] Place place() const { return {"the region was registered", stack}; }

  Device& device;
  const Mr& mr;
  const Stack* stack;
  uint64_t iova;
  uint32_t access;
  /// Whether some of its pages may have been unmapped or protected, so that an access could fault.
  bool has_changed = false;
  /// Whether plain WRITEs have filled a receive's buffer. Their bytes could be taken for a pattern.
  bool has_writes_into_receives = false;
  std::pmr::map<uint64_t, LostBytes> lost;  ///< by their ends; they do not overlap
  boost::intrusive::list<RegionUser, boost::intrusive::base_hook<RegionUser>,
                         boost::intrusive::constant_time_size<false>>
      users;
};

class RegionTable {
 public:
  RegionTable(Findings& findings, std::pmr::memory_resource* heap)
      : findings_(findings), by_key_(heap) {}

  void add(Device& device, const Mr& mr, const Stack* stack);
  /// The region must have no user.
  void remove(Region& region);
  void remove_all_of(const Device& device);

  Region* find(const Device& device, uint32_t key);
  /// The region that `device`'s QP reaches with that key, if that is in this process and is wanted.
  template <typename Predicate>
  const Region* find_peer(Device& device, abi::Handle qp, uint32_t key,
                          const Predicate& is_wanted) {
    for (auto next = by_key_.lower_bound({key, nullptr});
         next != by_key_.end() && next->first.first == key; ++next) {
      const Region& region = next->second;
      if (is_wanted(region) && is_connected(device, qp, region.device)) return &region;
    }
    return nullptr;
  }
  /// Whether any region has that key.
  [[nodiscard]] bool has_key(uint32_t key) const;
  [[nodiscard]] bool pins(Range bytes) { return pinning_.find(bytes) != nullptr; }
  [[nodiscard]] bool has_lost_bytes() const { return lost_count_ != 0; }
  /// It needs no lock.
  [[nodiscard]] bool has_on_demand_region() const { return on_demand_count_ != 0; }

  void note_change(Range pages);
  void lose(Range bytes, LostBytes::Cause cause, const Stack* stack);
  /// The allocator may hand these bytes out again. A registration cache then rightly uses the key.
  void forget_free(Range bytes);

 private:
  using Key = std::pair<uint32_t, const Device*>;

  static bool is_connected(Device& device, abi::Handle qp, Device& peer);
  void add_lost(Region& region, LostBytes lost);

  Findings& findings_;
  std::pmr::map<Key, Region> by_key_;
  RangeIndex<Region> pinning_;
  size_t lost_count_ = 0;
  std::atomic<size_t> on_demand_count_ = 0;
};

}  // namespace urnic::provider::check
