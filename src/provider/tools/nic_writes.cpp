#include "provider/tools/nic_writes.h"

#include "provider/tools/marks.h"

namespace urnic::provider::tools {
namespace {

/// Valgrind marks one byte at a time, and an on-demand region may be the whole address space.
constexpr uint64_t kLargestMarkedOnDemandBytes = uint64_t{1} << 30;

bool lets_peers_write(uint32_t access) {
  constexpr uint32_t kThroughWindow = IBV_ACCESS_MW_BIND | IBV_ACCESS_LOCAL_WRITE;
  return (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0 ||
         (access & kThroughWindow) == kThroughWindow;
}

}  // namespace

void NicWrites::add_region(uint32_t key, const abi::RegisterRegion& region) {
  const bool is_too_large =
      (region.access & IBV_ACCESS_ON_DEMAND) != 0 && region.length > kLargestMarkedOnDemandBytes;
  if (lets_peers_write(region.access) && !is_too_large)
    mark_initialised({region.address, region.address + region.length});
  const std::scoped_lock lock(mutex_);
  regions_[key] = region;
}

void NicWrites::remove_region(uint32_t key) {
  const std::scoped_lock lock(mutex_);
  regions_.erase(key);
}

void NicWrites::expect(std::span<const ibv_sge> buffers) {
  const std::scoped_lock lock(mutex_);
  for (const ibv_sge& buffer : buffers) {
    // The address and the key of an empty buffer need not be set.
    if (buffer.length == 0) continue;
    const auto found = regions_.find(buffer.lkey);
    if (found == regions_.end()) continue;
    const abi::RegisterRegion& region = found->second;
    const uint64_t offset = buffer.addr - region.iova;
    if (offset >= region.length) continue;
    const uint64_t start = region.address + offset;
    mark_initialised({start, start + std::min<uint64_t>(buffer.length, region.length - offset)});
  }
}

}  // namespace urnic::provider::tools
