#include "transport/memory/memory_keys.h"

#include <fmt/format.h>

#include "abi/error.h"

namespace urnic::transport {
namespace {

using Problem = KeyFinding::Problem;

constexpr uint32_t kRemoteChange = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
constexpr uint32_t kRemoteAccess = kRemoteChange | IBV_ACCESS_REMOTE_READ | kAccessFlushGlobal;
constexpr uint32_t kKnownAccess = kRemoteAccess | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND |
                                  IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND |
                                  IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;

/// UCX orders its requests with a READ of a key that it reserves through mlx5's own interface. On
/// any other device it has no such key, yet still READs, with the number that it uses for "none".
bool is_ucx_fence(uint32_t key, uint64_t iova, uint32_t length, uint32_t access) {
  constexpr uint32_t kNoKey = 0xff;  // never a region's, since its index is 0
  return key == kNoKey && iova == 0 && length == 8 && access == IBV_ACCESS_REMOTE_READ;
}

Grant checked(Grant grant) {
  if ((grant.access & kAccessFlushPersistent) != 0) {
    throw abi::Error(EOPNOTSUPP, "IBV_ACCESS_FLUSH_PERSISTENT is not supported");
  }
  if ((grant.access & ~kKnownAccess) != 0) {
    throw abi::Error(EINVAL,
                     fmt::format("unknown access flags {:#x}", grant.access & ~kKnownAccess));
  }
  if ((grant.access & kRemoteChange) != 0 && (grant.access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    throw abi::Error(EINVAL, "remote write and atomic access need IBV_ACCESS_LOCAL_WRITE too");
  }
  if (grant.length > UINT64_MAX - std::max(grant.address, grant.iova)) {
    throw abi::Error(EINVAL, "the region runs past the end of the address space");
  }
  return grant;
}

ExtentMap map_of(const Grant& grant, std::span<const ExtentMap::Entry> extents) {
  ExtentMap map(grant.address, grant.length,
                (grant.access & IBV_ACCESS_ON_DEMAND) != 0 ? abi::CopyReason::kOnDemand
                                                           : abi::CopyReason::kCopyMode);
  for (const ExtentMap::Entry& extent : extents) map.set(extent);
  return map;
}

}  // namespace

MemoryKey::MemoryKey(KeyTable& table, Kind kind, Grant grant,
                     std::span<const ExtentMap::Entry> extents)
    : table_(table), kind_(kind) {
  set_grant(checked(std::move(grant)));
  if (is_window()) unbind();
  if (kind_ == Kind::kRegion) extents_ = map_of(grant_, extents);
  table_.insert(*this);
  table_.add_to_totals(extents_);
}

MemoryKey::~MemoryKey() { revoke(); }

void MemoryKey::set_grant(Grant grant) {
  grant_ = std::move(grant);
  domain_.store(grant_.pd.get(), std::memory_order_relaxed);
  domain_space_.store(grant_.pd->space.get(), std::memory_order_relaxed);
}

void MemoryKey::revoke() {
  if (std::exchange(is_revoked_, true)) return;
  table_.remove_from_totals(extents_);
  table_.entries_.remove(key_ >> KeyTable::kTagBits);
}

void MemoryKey::reregister(Grant grant, std::span<const ExtentMap::Entry> extents) {
  if (kind_ != Kind::kRegion) throw abi::Error(EINVAL, "only a plain region can be reregistered");
  grant = checked(std::move(grant));
  ExtentMap map = map_of(grant, extents);
  table_.remove_from_totals(extents_);
  extents_ = std::move(map);
  table_.add_to_totals(extents_);
  set_grant(std::move(grant));
  if (freed_marks_) freed_marks_->clear();
}

void MemoryKey::change_access(Grant grant) {
  const uint32_t changed = grant.access ^ grant_.access;
  if (kind_ != Kind::kRegion || grant.address != grant_.address || grant.length != grant_.length ||
      (changed & (IBV_ACCESS_ON_DEMAND | (grant.access & IBV_ACCESS_LOCAL_WRITE))) != 0) {
    throw abi::Error(EINVAL, "that change of a region needs new extents");
  }
  set_grant(checked(std::move(grant)));
}

void MemoryKey::set_extents(std::span<const ExtentMap::Entry> extents) {
  const size_t before = extents_.size();
  table_.remove_from_totals(extents_);
  try {
    for (const ExtentMap::Entry& extent : extents) extents_.set(extent);
  } catch (const std::bad_alloc&) {
    table_.add_to_totals(extents_);
    throw;
  }
  table_.add_to_totals(extents_);

  if (extents_.size() > KeyTable::kMaxRegionExtents) {
    throw abi::Error(
        ENOSPC, fmt::format("the region is in more than {} pieces", KeyTable::kMaxRegionExtents));
  }
  if (extents_.size() > std::max(before, KeyTable::kFewExtents) &&
      table_.extent_count_ > KeyTable::kMaxExtents) {
    throw abi::Error(ENOSPC, fmt::format("the device's regions are in more than {} pieces",
                                         KeyTable::kMaxExtents));
  }
}

void MemoryKey::lose() {
  table_.remove_from_totals(extents_);
  extents_.lose_all();
  table_.add_to_totals(extents_);
}

void MemoryKey::lose_all_but_lasting() {
  table_.remove_from_totals(extents_);
  extents_.lose_all_but_lasting();
  table_.add_to_totals(extents_);
}

FreedMarks& MemoryKey::watch(const std::shared_ptr<ContextCheck>& check) {
  if (!freed_marks_) {
    freed_marks_ = std::make_unique<FreedMarks>(check);
    is_watched_.store(true, std::memory_order_release);
  }
  return *freed_marks_;
}

bool MemoryKey::covers(uint64_t iova, uint64_t length) const {
  return iova >= grant_.iova && length <= grant_.length &&
         iova - grant_.iova <= grant_.length - length;
}

CheckedKey MemoryKey::as_checked() const {
  const MemoryKey& region = bound_region_ ? *bound_region_ : *this;
  return {.key = key_,
          .iova = grant_.iova,
          .length = grant_.length,
          .space = region.kind_ == Kind::kNullRegion ? nullptr : region.grant_.space.get(),
          .address = grant_.address,
          .map = &region.extents_};
}

Extent MemoryKey::extent(uint64_t iova, uint32_t length) const {
  return as_checked().extent(iova, length);
}

void MemoryKey::unbind() {
  grant_.address = grant_.length = grant_.iova = grant_.access = 0;
  bound_region_.reset();
}

void KeyTable::insert(MemoryKey& entry) {
  // Keys are random, so that one is no clue to another and a stale one is unlikely to work.
  for (;;) {
    entry.key_ = random_();
    const uint32_t index = entry.key_ >> kTagBits;
    if (index != 0 && index != wire::kMask24 && entries_.try_add(index, entry)) return;
  }
}

void KeyTable::add_to_totals(const ExtentMap& extents) {
  bytes_ += extents.bytes();
  extent_count_ += extents.size();
}

void KeyTable::remove_from_totals(const ExtentMap& extents) {
  bytes_ -= extents.bytes();
  extent_count_ -= extents.size();
}

// The checks of each packet are inline, so that a caller which ignores the reason does not compute
// it.

inline KeyTable::Check KeyTable::check_domain(const ProtectionDomain* pd, uint32_t key) const {
  MemoryKey* entry = entries_.find(key >> kTagBits);
  if (entry == nullptr) return {nullptr, Problem::kNoSuchKey};
  if (entry->domain_.load(std::memory_order_relaxed) == pd) [[likely]]
    return {entry};
  if (pd == nullptr) return {nullptr, Problem::kNoSuchKey};
  const bool is_same_context =
      entry->domain_space_.load(std::memory_order_relaxed) == pd->space.get();
  return {nullptr, is_same_context ? Problem::kOtherDomain : Problem::kOtherContext};
}

inline KeyTable::Check KeyTable::check_key(const ProtectionDomain* pd, uint32_t key) const {
  const Check check = check_domain(pd, key);
  if (!check.passed() || check.entry->key_ == key) return check;
  if (check.entry->is_window()) return {check.entry, Problem::kStaleTag, check.entry->key_};
  return {nullptr, Problem::kNoSuchKey};
}

inline KeyTable::Check KeyTable::check_grant(MemoryKey& entry, std::optional<Range> range,
                                             uint32_t access) {
  const uint32_t missing = access & ~entry.grant_.access;
  if (missing == 0 && (!range || entry.covers(range->iova, range->length))) [[likely]] {
    return {&entry};
  }
  if (entry.is_unbound_window()) return {&entry, Problem::kUnbound};
  return {&entry, missing != 0 ? Problem::kMissingRight : Problem::kOutOfRange, missing};
}

inline KeyTable::Check KeyTable::check_local(const ProtectionDomain& pd, uint32_t key,
                                             std::optional<Range> range, uint32_t access) const {
  const Check check = check_key(&pd, key);
  if (!check.passed()) return check;
  if (check.entry->is_window()) return {check.entry, Problem::kIsWindow};
  return check_grant(*check.entry, range, access);
}

inline KeyTable::Check KeyTable::check_remote(Claimant claimant, uint32_t key,
                                              std::optional<Range> range, uint32_t access) const {
  Check check = check_key(claimant.pd, key);
  if (check.passed()) check = check_grant(*check.entry, range, access);
  if (!check.passed()) return check;
  const MemoryKey& entry = *check.entry;
  if (entry.kind_ == MemoryKey::Kind::kWindowType2 && entry.bound_qp_ != claimant.qp) {
    return {check.entry, Problem::kOtherQp, value_of(entry.bound_qp_)};
  }
  return check;
}

KeyTable::Check KeyTable::check_window_to_bind(Claimant claimant,
                                               const abi::BindSegment& request) const {
  const Check check = check_domain(claimant.pd, request.window_key);
  if (!check.passed()) return check;
  MemoryKey* window = check.entry;
  // Another thread may have given the slot to a new key during the look-up.
  if (window->key_ >> kTagBits != request.window_key >> kTagBits)
    return {nullptr, Problem::kNoSuchKey};
  if (!window->is_window()) return {window, Problem::kNotWindow};
  if (window->kind_ == MemoryKey::Kind::kWindowType2) {
    if (window->bound_region_) return {window, Problem::kStillBound};
    if (request.length == 0) return {window, Problem::kEmptyBind};
  } else if ((request.access & IBV_ACCESS_ZERO_BASED) != 0) {
    return {window, Problem::kZeroBasedType1};
  }
  return check;
}

KeyTable::Check KeyTable::check_region_to_bind(Claimant claimant,
                                               const abi::BindSegment& request) const {
  const Check check = check_key(claimant.pd, request.region_key);
  if (!check.passed()) return check;
  const uint32_t needed =
      IBV_ACCESS_MW_BIND | ((request.access & kRemoteChange) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
  return check_grant(*check.entry, Range{request.address, request.length}, needed);
}

KeyTable::Check KeyTable::check_invalidation(Claimant claimant, uint32_t key,
                                             Invalidator invalidator) const {
  const Check check = check_key(claimant.pd, key);
  if (!check.passed()) return check;
  MemoryKey* window = check.entry;
  if (window->kind_ != MemoryKey::Kind::kWindowType2) return {window, Problem::kNotType2};
  if (window->bound_qp_ == claimant.qp) return check;
  if (window->bound_region_) return {window, Problem::kOtherQp, value_of(window->bound_qp_)};
  return invalidator == Invalidator::kPeer ? Check{window, Problem::kUnbound} : check;
}

bool KeyTable::resolve_local(const ProtectionDomain& pd, std::span<const ibv_sge> list,
                             uint64_t offset, uint32_t length, uint32_t access,
                             Extents& extents) const {
  for (const ibv_sge& sge : list) {
    if (length == 0) break;
    if (offset >= sge.length) {
      offset -= sge.length;
      continue;
    }
    const auto part = static_cast<uint32_t>(std::min<uint64_t>(length, sge.length - offset));
    const Check region = check_local(pd, sge.lkey, Range{sge.addr, offset + part}, access);
    if (!region.passed()) return false;
    extents.add(region.entry->extent(sge.addr + offset, part));
    length -= part;
    offset = 0;
  }
  return length == 0;
}

std::optional<Extent> KeyTable::resolve_remote(Claimant claimant, uint32_t key, uint64_t iova,
                                               uint32_t length, uint32_t access,
                                               const MemoryKey** watched) const {
  if (length == 0) return Extent{};
  const Check check = check_remote(claimant, key, Range{iova, length}, access);
  if (check.passed()) {
    if (watched != nullptr) *watched = check.entry->watched_region();
    return check.entry->extent(iova, length);
  }
  if (is_ucx_fence(key, iova, length, access)) return Extent{.length = length};
  return std::nullopt;
}

CheckedKey KeyTable::check_for_sending(const ProtectionDomain& pd, uint32_t key) const {
  const Check check = check_local(pd, key, std::nullopt, 0);
  return check.passed() ? check.entry->as_checked() : CheckedKey{};
}

CheckedKey KeyTable::check_for_peer(Claimant claimant, uint32_t key, uint32_t access) const {
  const Check check = check_remote(claimant, key, std::nullopt, access);
  if (!check.passed()) return {};
  if (access == IBV_ACCESS_REMOTE_WRITE && check.entry->watched_region() != nullptr) return {};
  return check.entry->as_checked();
}

bool KeyTable::grants(Claimant claimant, uint32_t key, uint32_t access) const {
  return check_remote(claimant, key, std::nullopt, access).passed();
}

bool KeyTable::bind(Claimant claimant, const abi::BindSegment& request) {
  const Check target = check_window_to_bind(claimant, request);
  if (!target.passed()) return false;
  MemoryKey& window = *target.entry;
  if (request.length == 0) {
    window.unbind();
  } else {
    const Check region = check_region_to_bind(claimant, request);
    if (!region.passed()) return false;
    window.grant_.address = region.entry->extent(request.address, 0).address;
    window.grant_.length = request.length;
    window.grant_.iova = (request.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : request.address;
    window.grant_.access = request.access & kRemoteAccess;
    window.bound_region_ = region.entry->shared_from_this();
    window.bound_qp_ = claimant.qp;
  }
  window.key_ = request.window_key;
  return true;
}

bool KeyTable::invalidate(Claimant claimant, uint32_t key, Invalidator invalidator) {
  const Check window = check_invalidation(claimant, key, invalidator);
  if (window.passed()) window.entry->unbind();
  return window.passed();
}

KeyFinding KeyTable::finding_of(Check check, uint32_t key, Range range) {
  KeyFinding finding{check.problem, key, check.other, range.iova, range.length};
  if (check.problem == Problem::kOutOfRange) {
    finding.start = check.entry->grant_.iova;
    finding.size = check.entry->grant_.length;
  }
  return finding;
}

KeyFinding KeyTable::examine_local(const ProtectionDomain& pd, std::span<const ibv_sge> list,
                                   uint32_t access) const {
  for (const ibv_sge& sge : list) {
    if (sge.length == 0) continue;
    const Range range{sge.addr, sge.length};
    const Check check = check_local(pd, sge.lkey, range, access);
    if (!check.passed()) return finding_of(check, sge.lkey, range);
  }
  return {};
}

KeyFinding KeyTable::examine_remote(Claimant claimant, uint32_t key, uint64_t iova, uint32_t length,
                                    uint32_t access) const {
  const Range range{iova, length};
  Check check =
      check_remote(claimant, key, length != 0 ? std::optional(range) : std::nullopt, access);
  // The null region's key passes, and the responder then finds no word for an atomic.
  if (check.passed() && check.entry->kind_ == MemoryKey::Kind::kNullRegion) {
    check.problem = Problem::kNullRegion;
  }
  return finding_of(check, key, range);
}

KeyFinding KeyTable::examine_bind(Claimant claimant, const abi::BindSegment& request) const {
  const Check window = check_window_to_bind(claimant, request);
  if (window.problem == Problem::kStillBound) return finding_of(window, window.entry->key_);
  if (!window.passed()) return finding_of(window, request.window_key);
  return finding_of(check_region_to_bind(claimant, request), request.region_key,
                    {request.address, request.length});
}

KeyFinding KeyTable::examine_invalidation(Claimant claimant, uint32_t key,
                                          Invalidator invalidator) const {
  return finding_of(check_invalidation(claimant, key, invalidator), key);
}

void KeyTable::examine_word(Claimant claimant, uint32_t key, uint64_t iova, DmaQueue& dma,
                            Evidence& evidence) const {
  constexpr uint32_t kBytes = sizeof(uint64_t);
  const std::optional<Extent> word = resolve_remote(claimant, key, iova, kBytes, 0);
  if (!word || word->space == nullptr) return;
  evidence.actual = kBytes;
  for (uint32_t done = 0; done < kBytes && evidence.extent_kind != ExtentKind::kLost;) {
    const ExtentMap::Piece piece =
        word->map->first_piece(*word->space, word->address + done, kBytes - done);
    if (!piece.is_direct()) {
      evidence.extent_kind = piece.kind;
      evidence.program_has_ended = dma.program_has_ended(*piece.space);
    }
    done += piece.length;
  }
}

}  // namespace urnic::transport
