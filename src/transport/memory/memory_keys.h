// Protection domains, regions and windows, and the checks that turn a key and a range into memory.
// Keys are checked again in every burst, so nothing refers to a region once it is gone.
//
// Any engine may look up any key, but reads no more of it than its domain unless that is the
// domain of its own queue pair. So a key may change while the engines of its own program are held
// or between bursts. Only one engine may serve a program that has windows.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "abi/work_queue.h"
#include "transport/check/freed_marks.h"
#include "transport/diagnostics/incident.h"
#include "transport/memory/dma.h"
#include "transport/slot_table.h"
#include "wire/psn.h"

namespace urnic::transport {

// IBV_ACCESS_FLUSH_GLOBAL and IBV_ACCESS_FLUSH_PERSISTENT, which rdma-core 44's header lacks.
inline constexpr uint32_t kAccessFlushGlobal = 1U << 8;
inline constexpr uint32_t kAccessFlushPersistent = 1U << 9;

struct ProtectionDomain {
  /// That of the context which made the domain, and so tells contexts apart. Regions have their
  /// own.
  std::shared_ptr<AddressSpace> space;
};

class KeyTable;
struct CheckedKey;

/// What a key grants.
struct Grant {
  std::shared_ptr<ProtectionDomain> pd;
  uint64_t address = 0;
  uint64_t length = 0;
  uint64_t iova = 0;
  uint32_t access = 0;                  ///< ibv_access_flags
  std::shared_ptr<AddressSpace> space;  ///< what a region's copied extents are in
};

/// A region or a window, which holds its key for as long as it lives.
class MemoryKey : public std::enable_shared_from_this<MemoryKey> {
 public:
  enum class Kind : uint8_t { kRegion, kNullRegion, kWindowType1, kWindowType2 };

  /// `extents` are applied in order, over a region that is all copied at its own address. A window
  /// starts unbound, and takes only the domain from `grant`. Throws abi::Error.
  MemoryKey(KeyTable& table, Kind kind, Grant grant,
            std::span<const ExtentMap::Entry> extents = {});
  MemoryKey(const MemoryKey&) = delete;
  MemoryKey& operator=(const MemoryKey&) = delete;
  ~MemoryKey();

  /// Takes the key out of the table. It may be destroyed once every engine has been between bursts.
  void revoke();

  [[nodiscard]] uint32_t key() const { return key_; }
  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] const Grant& grant() const { return grant_; }
  /// Null unless this is a window that is bound.
  [[nodiscard]] const MemoryKey* bound_region() const { return bound_region_.get(); }
  /// Changes a region in place. Throws abi::Error and changes nothing if `grant` is not valid.
  void reregister(Grant grant, std::span<const ExtentMap::Entry> extents = {});
  /// The same, but it keeps its extents, and so cannot become writable or on-demand.
  void change_access(Grant grant);

  /// All zero for a window or a null region.
  [[nodiscard]] RegionBytes bytes() const { return extents_.bytes(); }
  /// Replaces parts of a plain region, within which they must lie. Throws abi::Error if that leaves
  /// too many extents, and the caller must then lose the region.
  void set_extents(std::span<const ExtentMap::Entry> extents);
  /// Makes every later access fail.
  void lose();
  /// The same, but for its lasting extents.
  void lose_all_but_lasting();

  // For the checker. Peers' accesses to a *watched* region are looked at one packet at a time.

  /// Has a plain region watched from now on, always for the same check. Engines may be running.
  FreedMarks& watch(const std::shared_ptr<ContextCheck>& check);
  /// Null unless it is watched.
  [[nodiscard]] const FreedMarks* freed_marks() const { return freed_marks_.get(); }
  [[nodiscard]] bool reorders_writes() const {
    return freed_marks_ && freed_marks_->check()->reorders_writes() &&
           (grant_.access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  }

 private:
  friend class KeyTable;

  [[nodiscard]] bool is_window() const {
    return kind_ == Kind::kWindowType1 || kind_ == Kind::kWindowType2;
  }
  [[nodiscard]] bool is_unbound_window() const { return is_window() && !bound_region_; }
  [[nodiscard]] bool covers(uint64_t iova, uint64_t length) const;
  /// The region behind this key if that is watched, and otherwise null.
  [[nodiscard]] const MemoryKey* watched_region() const {
    const MemoryKey& region = bound_region_ ? *bound_region_ : *this;
    // Acquire: pairs with watch(), which makes the marks first.
    return region.is_watched_.load(std::memory_order_acquire) ? &region : nullptr;
  }
  [[nodiscard]] CheckedKey as_checked() const;
  [[nodiscard]] Extent extent(uint64_t iova, uint32_t length) const;
  void unbind();
  void set_grant(Grant grant);

  KeyTable& table_;
  // What the engines of other programs may read: the grant's domain, and the domain's space.
  std::atomic<const ProtectionDomain*> domain_ = nullptr;
  std::atomic<const AddressSpace*> domain_space_ = nullptr;
  Kind kind_;
  bool is_revoked_ = false;
  std::atomic<bool> is_watched_ = false;
  uint32_t key_ = 0;
  Grant grant_;
  std::shared_ptr<MemoryKey> bound_region_;
  wire::Qpn bound_qp_{};
  ExtentMap extents_;  ///< empty for a window, which uses its region's
  std::unique_ptr<FreedMarks> freed_marks_;
};

/// Part of a scatter list, checked.
class Extents {
 public:
  void add(const Extent& extent) { extents_[count_++] = extent; }
  [[nodiscard]] std::span<const Extent> all() const { return {extents_.data(), count_}; }

 private:
  std::array<Extent, abi::kMaxSge> extents_;
  size_t count_ = 0;
};

/// A key that has passed every check but that of the range, for the rest of a run of packets. One
/// that was refused covers nothing.
struct CheckedKey {
  /// False also for an empty range at the very end.
  [[nodiscard]] bool covers(uint32_t wanted_key, uint64_t wanted_iova, uint64_t bytes) const {
    const uint64_t offset = wanted_iova - iova;
    return wanted_key == key && offset < length && bytes <= length - offset;
  }
  /// Requires that it covers the range.
  [[nodiscard]] Extent extent(uint64_t wanted_iova, uint32_t bytes) const {
    const uint64_t start = address + (wanted_iova - iova);
    return {space, start, bytes, map->find_direct(start, bytes), map};
  }

  uint32_t key = 0;
  uint64_t iova = 0;
  uint64_t length = 0;
  // As in the Extent of its first byte.
  AddressSpace* space = nullptr;
  uint64_t address = 0;
  const ExtentMap* map = nullptr;
};

class KeyTable {
 public:
  /// Extents take the daemon's memory, so they are limited for each region and for the device. The
  /// device's limit spares regions with few extents, so that one program cannot break the others.
  static constexpr size_t kMaxRegionExtents = size_t{1} << 17;
  static constexpr size_t kMaxExtents = size_t{1} << 20;
  static constexpr size_t kFewExtents = 64;

  using RandomSource = std::function<uint32_t()>;

  explicit KeyTable(RandomSource random) : random_(std::move(random)) {}

  void take_retired(Retired& taken) { entries_.take_retired(taken); }

  /// The sum over all regions.
  [[nodiscard]] const RegionBytes& bytes() const { return bytes_; }

  /// Checks bytes [offset, offset + length) of a scatter list. False if a key refuses them or the
  /// list is too short. `access` is IBV_ACCESS_LOCAL_WRITE or 0.
  bool resolve_local(const ProtectionDomain& pd, std::span<const ibv_sge> list, uint64_t offset,
                     uint32_t length, uint32_t access, Extents& extents) const;

  /// Who asks for remote access, or to change a window.
  struct Claimant {
    const ProtectionDomain* pd;
    wire::Qpn qp;
  };

  /// An empty range passes whatever its key is. UCX's fence passes too, and reads zeros. If the
  /// bytes are in a watched region, that is stored in `watched`.
  [[nodiscard]] std::optional<Extent> resolve_remote(Claimant claimant, uint32_t key, uint64_t iova,
                                                     uint32_t length, uint32_t access,
                                                     const MemoryKey** watched = nullptr) const;
  [[nodiscard]] CheckedKey check_for_sending(const ProtectionDomain& pd, uint32_t key) const;
  /// Refuses to write to a watched region.
  [[nodiscard]] CheckedKey check_for_peer(Claimant claimant, uint32_t key, uint32_t access) const;
  /// Whether the key grants `access` to anything at all.
  [[nodiscard]] bool grants(Claimant claimant, uint32_t key, uint32_t access) const;

  /// A peer may invalidate only a window that was last bound to the QP that it reaches.
  enum class Invalidator : uint8_t { kOwner, kPeer };

  bool bind(Claimant claimant, const abi::BindSegment& request);
  bool invalidate(Claimant claimant, uint32_t key, Invalidator invalidator);

  // Why one of the above has refused. Each runs the same check again, and adds the details.
  [[nodiscard]] KeyFinding examine_local(const ProtectionDomain& pd, std::span<const ibv_sge> list,
                                         uint32_t access) const;
  [[nodiscard]] KeyFinding examine_remote(Claimant claimant, uint32_t key, uint64_t iova,
                                          uint32_t length, uint32_t access) const;
  [[nodiscard]] KeyFinding examine_bind(Claimant claimant, const abi::BindSegment& request) const;
  [[nodiscard]] KeyFinding examine_invalidation(Claimant claimant, uint32_t key,
                                                Invalidator invalidator) const;
  /// Adds to `evidence` why an atomic could not reach a word that its key grants.
  void examine_word(Claimant claimant, uint32_t key, uint64_t iova, DmaQueue& dma,
                    Evidence& evidence) const;

 private:
  friend class MemoryKey;

  /// The low byte of a key is a tag, which changes as a window is rebound.
  static constexpr unsigned kTagBits = 8;

  /// The outcome of a check. It is small enough to be returned in registers.
  struct Check {
    MemoryKey* entry;  ///< null unless the key is in the domain for which it was checked
    KeyFinding::Problem problem = KeyFinding::Problem::kNone;
    uint32_t other = 0;  ///< as in KeyFinding

    [[nodiscard]] bool passed() const { return problem == KeyFinding::Problem::kNone; }
  };
  struct Range {
    uint64_t iova;
    uint64_t length;
  };

  void insert(MemoryKey& entry);
  void add_to_totals(const ExtentMap& extents);
  void remove_from_totals(const ExtentMap& extents);

  /// Ignores the key's tag. It alone touches keys of other domains, and reads only their domain.
  [[nodiscard]] Check check_domain(const ProtectionDomain* pd, uint32_t key) const;
  [[nodiscard]] Check check_key(const ProtectionDomain* pd, uint32_t key) const;
  [[nodiscard]] static Check check_grant(MemoryKey& entry, std::optional<Range> range,
                                         uint32_t access);
  [[nodiscard]] Check check_local(const ProtectionDomain& pd, uint32_t key,
                                  std::optional<Range> range, uint32_t access) const;
  [[nodiscard]] Check check_remote(Claimant claimant, uint32_t key, std::optional<Range> range,
                                   uint32_t access) const;
  [[nodiscard]] Check check_window_to_bind(Claimant claimant,
                                           const abi::BindSegment& request) const;
  [[nodiscard]] Check check_region_to_bind(Claimant claimant,
                                           const abi::BindSegment& request) const;
  [[nodiscard]] Check check_invalidation(Claimant claimant, uint32_t key,
                                         Invalidator invalidator) const;
  [[nodiscard]] static KeyFinding finding_of(Check check, uint32_t key, Range range = {});

  SlotTable<MemoryKey> entries_;
  RandomSource random_;
  RegionBytes bytes_;
  size_t extent_count_ = 0;
};

}  // namespace urnic::transport
