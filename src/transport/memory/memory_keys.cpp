#include "transport/memory/memory_keys.h"

#include <fmt/format.h>

#include "abi/error.h"

namespace urnic::transport {
namespace {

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
    : table_(table), kind_(kind), grant_(checked(std::move(grant))) {
  if (is_window()) unbind();
  if (kind_ == Kind::kRegion) extents_ = map_of(grant_, extents);
  key_ = table_.insert(*this);
  table_.add_to_totals(extents_);
}

MemoryKey::~MemoryKey() {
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
  grant_ = std::move(grant);
}

void MemoryKey::change_access(Grant grant) {
  const uint32_t changed = grant.access ^ grant_.access;
  if (kind_ != Kind::kRegion || grant.address != grant_.address || grant.length != grant_.length ||
      (changed & (IBV_ACCESS_ON_DEMAND | (grant.access & IBV_ACCESS_LOCAL_WRITE))) != 0) {
    throw abi::Error(EINVAL, "that change of a region needs new extents");
  }
  grant_ = checked(std::move(grant));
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

bool MemoryKey::covers(uint64_t iova, uint64_t length) const {
  return iova >= grant_.iova && length <= grant_.length &&
         iova - grant_.iova <= grant_.length - length;
}

Extent MemoryKey::extent(uint64_t iova, uint32_t length) const {
  const uint64_t address = grant_.address + (iova - grant_.iova);
  const MemoryKey& region = bound_region_ ? *bound_region_ : *this;
  return {region.kind_ == Kind::kNullRegion ? nullptr : region.grant_.space.get(), address, length,
          region.extents_.find_direct(address, length), &region.extents_};
}

void MemoryKey::unbind() {
  // The domain is left untouched, since another engine may be comparing it.
  grant_.address = grant_.length = grant_.iova = grant_.access = 0;
  bound_region_.reset();
}

uint32_t KeyTable::insert(MemoryKey& entry) {
  // Keys are random, so that one is no clue to another and a stale one is unlikely to work.
  for (;;) {
    const auto key = static_cast<uint32_t>(random_());
    const uint32_t index = key >> kTagBits;
    if (index != 0 && index != wire::kMask24 && entries_.try_add(index, entry)) return key;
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

MemoryKey* KeyTable::find_any_tag(const ProtectionDomain* pd, uint32_t key) const {
  MemoryKey* found = entries_.find(key >> kTagBits);
  return found != nullptr && found->grant_.pd.get() == pd ? found : nullptr;
}

MemoryKey* KeyTable::find(const ProtectionDomain* pd, uint32_t key) const {
  MemoryKey* entry = find_any_tag(pd, key);
  return entry != nullptr && entry->key_ == key ? entry : nullptr;
}

MemoryKey* KeyTable::find_remote(Claimant claimant, uint32_t key, uint32_t access) const {
  MemoryKey* entry = find(claimant.pd, key);
  if (entry == nullptr || (entry->grant_.access & access) != access) return nullptr;
  const bool tied_to_qp = entry->kind_ == MemoryKey::Kind::kWindowType2;
  return !tied_to_qp || entry->bound_qp_ == claimant.qp ? entry : nullptr;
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
    const MemoryKey* region = find(&pd, sge.lkey);
    if (region == nullptr || region->is_window() || (region->grant_.access & access) != access ||
        !region->covers(sge.addr, offset + part)) {
      return false;
    }
    extents.add(region->extent(sge.addr + offset, part));
    length -= part;
    offset = 0;
  }
  return length == 0;
}

std::optional<Extent> KeyTable::resolve_remote(Claimant claimant, uint32_t key, uint64_t iova,
                                               uint32_t length, uint32_t access) const {
  if (length == 0) return Extent{};
  const MemoryKey* entry = find_remote(claimant, key, access);
  if (entry != nullptr && entry->covers(iova, length)) return entry->extent(iova, length);
  if (is_ucx_fence(key, iova, length, access)) return Extent{.length = length};
  return std::nullopt;
}

bool KeyTable::grants(Claimant claimant, uint32_t key, uint32_t access) const {
  return find_remote(claimant, key, access) != nullptr;
}

bool KeyTable::bind(Claimant claimant, const abi::BindSegment& request) {
  MemoryKey* window = find_any_tag(claimant.pd, request.window_key);
  if (window == nullptr || !window->is_window()) return false;
  const bool type2 = window->kind_ == MemoryKey::Kind::kWindowType2;
  const bool zero_based = (request.access & IBV_ACCESS_ZERO_BASED) != 0;
  if (type2 ? window->bound_region_ || request.length == 0 : zero_based) return false;

  if (request.length == 0) {
    window->unbind();
  } else {
    MemoryKey* region = find(claimant.pd, request.region_key);
    const uint32_t needed =
        IBV_ACCESS_MW_BIND | ((request.access & kRemoteChange) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (region == nullptr || (region->grant_.access & needed) != needed ||
        !region->covers(request.address, request.length)) {
      return false;
    }
    window->grant_.address = region->extent(request.address, 0).address;
    window->grant_.length = request.length;
    window->grant_.iova = zero_based ? 0 : request.address;
    window->grant_.access = request.access & kRemoteAccess;
    window->bound_region_ = region->shared_from_this();
    window->bound_qp_ = claimant.qp;
  }
  window->key_ = request.window_key;
  return true;
}

bool KeyTable::invalidate_locally(Claimant claimant, uint32_t key) {
  MemoryKey* window = find(claimant.pd, key);
  if (window == nullptr || window->kind_ != MemoryKey::Kind::kWindowType2) return false;
  if (window->bound_region_ && window->bound_qp_ != claimant.qp) return false;
  window->unbind();
  return true;
}

bool KeyTable::invalidate_for_peer(Claimant claimant, uint32_t key) {
  return grants(claimant, key, 0) && invalidate_locally(claimant, key);
}

}  // namespace urnic::transport
