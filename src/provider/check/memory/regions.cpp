#include "provider/check/memory/regions.h"

#include "abi/check_commands.h"

namespace urnic::provider::check {
namespace {

/// A peer can also reach a region through a window.
constexpr uint32_t kPeerAccess = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                                 IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;

Range registered_addresses(const Mr& mr) {
  const abi::RegisterRegion& region = mr.registration;
  if (mr.source != Mr::Source::kProgram || region.is_null != 0) return {};
  // An implicit on-demand region has the length SIZE_MAX.
  return {region.address, region.address + std::min(region.length, ~region.address)};
}

void mark_for_peers(Region& region, Range bytes, uint32_t finding) {
  region.device.ask(abi::MarkFreed{region.mr.handle, finding, bytes.start, bytes.length()});
}

}  // namespace

Region::Region(Device& device, const Mr& mr, const Stack* stack, std::pmr::memory_resource* heap)
    : IndexedRange(registered_addresses(mr)),
      device(device),
      mr(mr),
      stack(stack),
      iova(mr.registration.iova),
      access(mr.registration.access),
      lost(heap) {}

Range Region::resolve(uint64_t address, uint64_t length) const {
  const uint64_t offset = address - iova;
  // A region of a descriptor is known for one only after it has been registered.
  if (mr.source != Mr::Source::kProgram || offset > bytes.length() ||
      length > bytes.length() - offset) {
    return {};
  }
  return {bytes.start + offset, bytes.start + offset + length};
}

const LostBytes* Region::find_lost(Range range) const {
  const auto first = lost.upper_bound(range.start);
  return first != lost.end() && first->second.bytes.overlaps(range) ? &first->second : nullptr;
}

void RegionTable::add(Device& device, const Mr& mr, const Stack* stack) {
  Region& region =
      by_key_.try_emplace({mr.lkey, &device}, device, mr, stack, by_key_.get_allocator().resource())
          .first->second;
  if (region.is_on_demand()) {
    ++on_demand_count_;
  } else if (!region.bytes.is_empty()) {
    pinning_.add(region);
  }
}

void RegionTable::remove(Region& region) {
  lost_count_ -= region.lost.size();
  if (region.is_on_demand()) --on_demand_count_;
  by_key_.erase({region.mr.lkey, &region.device});
}

void RegionTable::remove_all_of(const Device& device) {
  for (auto next = by_key_.begin(); next != by_key_.end();) {
    Region& region = (next++)->second;
    if (&region.device == &device) remove(region);
  }
}

Region* RegionTable::find(const Device& device, uint32_t key) {
  const auto found = by_key_.find({key, &device});
  return found != by_key_.end() ? &found->second : nullptr;
}

bool RegionTable::has_key(uint32_t key) const {
  const auto found = by_key_.lower_bound({key, nullptr});
  return found != by_key_.end() && found->first.first == key;
}

bool RegionTable::is_connected(Device& device, abi::Handle qp, Device& peer) {
  const std::optional<ibv_qp_attr> attributes = device.ask(abi::QueryQp{qp});
  const std::optional<abi::QueryPort::Reply> port = peer.ask(abi::QueryPort{});
  return attributes && port && std::ranges::any_of(port->gids, [&](const ibv_gid& gid) {
           return std::ranges::equal(gid.raw, attributes->ah_attr.grh.dgid.raw);
         });
}

void RegionTable::note_change(Range pages) {
  pinning_.for_each(pages, [](Region& region) { region.has_changed = true; });
}

void RegionTable::lose(Range bytes, LostBytes::Cause cause, const Stack* stack) {
  pinning_.for_each(
      bytes, [&](Region& region) { add_lost(region, {bytes.within(region.bytes), cause, stack}); });
}

void RegionTable::add_lost(Region& region, LostBytes lost) {
  while (const LostBytes* earlier = region.find_lost(lost.bytes)) {
    // What is freed at an address that was unmapped is other memory than the region's.
    if (lost.cause == LostBytes::Cause::kFreed) return;
    if (earlier->cause == LostBytes::Cause::kUnmapped) {
      lost.bytes = {std::min(lost.bytes.start, earlier->bytes.start),
                    std::max(lost.bytes.end, earlier->bytes.end)};
    } else if (earlier->peer_finding != abi::Finding::kNone) {
      mark_for_peers(region, earlier->bytes, abi::Finding::kNone);
    }
    region.lost.erase(earlier->bytes.end);
    --lost_count_;
  }
  if ((region.access & kPeerAccess) != 0) {
    lost.peer_finding =
        findings_.describe({.kind = Kind::kKeyUsedAfterFree,
                            .subject = {&region.device.context},
                            .places = {lost.place(), region.place()},
                            .identifying_places = 2,
                            .when = abi::Finding::When::kOnPeerAccess},
                           lost.cause == LostBytes::Cause::kFreed
                               ? "a peer used the key of memory that had been freed"
                               : "a peer used the key of memory that had been unmapped");
    mark_for_peers(region, lost.bytes, lost.peer_finding);
  }
  region.lost.emplace(lost.bytes.end, lost);
  ++lost_count_;
}

void RegionTable::forget_free(Range bytes) {
  if (lost_count_ == 0) return;
  pinning_.for_each(bytes, [&](Region& region) {
    auto next = region.lost.upper_bound(bytes.start);
    while (next != region.lost.end() && next->second.bytes.overlaps(bytes)) {
      const auto current = next++;
      const LostBytes& lost = current->second;
      if (lost.cause != LostBytes::Cause::kFreed) continue;
      if (lost.peer_finding != abi::Finding::kNone)
        mark_for_peers(region, lost.bytes, abi::Finding::kNone);
      region.lost.erase(current);
      --lost_count_;
    }
  });
}

}  // namespace urnic::provider::check
