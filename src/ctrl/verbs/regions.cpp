#include "ctrl/verbs/regions.h"

#include <fmt/format.h>

#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {
namespace {

using abi::CopyReason;
using transport::ExtentKind;
using transport::ExtentMap;

void check_extents(std::span<const abi::RegionExtent> extents) {
  uint64_t end = 0;
  for (const abi::RegionExtent& extent : extents) {
    if (extent.kind > ExtentKind::kLost ||
        static_cast<size_t>(extent.reason) >= abi::kCopyReasons) {
      throw abi::Error(EINVAL, "an extent has an unknown kind or reason");
    }
    if (extent.offset < end) throw abi::Error(EINVAL, "extents overlap, or are out of order");
    if (extent.length > UINT64_MAX - std::max(extent.offset, extent.source)) {
      throw abi::Error(EINVAL, "an extent runs past the end of the address space");
    }
    end = extent.offset + extent.length;
  }
}

/// A list from the shim that is well formed, with its shared extents mapped: all of them, or none.
class MappedList {
 public:
  /// Throws abi::Error.
  MappedList(std::span<const abi::RegionExtent> extents, const abi::Fd& file, config::DmaMode mode)
      : extents_(extents), pages_(extents.size()) {
    check_extents(extents_);
    refusal_ = mode == config::DmaMode::kMapped ? map_all(file) : CopyReason::kCopyMode;
  }

  /// Why the shared extents cannot be used for a region with that access, if they cannot.
  [[nodiscard]] std::optional<CopyReason> refusal(uint32_t access) const {
    const auto is_read_only = [](const auto& pages) { return pages && !pages->is_writable(); };
    if (!refusal_ && (access & IBV_ACCESS_LOCAL_WRITE) != 0 &&
        std::ranges::any_of(pages_, is_read_only)) {
      return CopyReason::kSharedMapping;
    }
    return refusal_;
  }

  /// What the list means for a region at that address. Shared extents that are refused are left
  /// out. Throws abi::Error if the region is too short.
  [[nodiscard]] std::vector<ExtentMap::Entry> entries_for(uint64_t address, uint64_t length,
                                                          uint32_t access) const {
    if (!extents_.empty() && extents_.back().offset + extents_.back().length > length) {
      throw abi::Error(EINVAL, "an extent runs past the end of its region");
    }
    const bool is_refused = refusal(access).has_value();
    std::vector<ExtentMap::Entry> entries;
    for (size_t i = 0; i < extents_.size(); ++i) {
      const abi::RegionExtent& extent = extents_[i];
      if (extent.kind != ExtentKind::kShared) {
        entries.push_back(
            {address + extent.offset, extent.length, extent.source, extent.kind, extent.reason});
      } else if (pages_[i] && !is_refused) {
        entries.push_back({.address = address + extent.offset,
                           .length = extent.length,
                           .source = reinterpret_cast<uint64_t>(pages_[i]->memory()),
                           .kind = ExtentKind::kShared,
                           .guard = pages_[i]->guard(),
                           .mapping = pages_[i],
                           .is_lasting = extent.is_lasting != 0});
      }
    }
    return entries;
  }

 private:
  /// Returns why that failed, if it did.
  std::optional<CopyReason> map_all(const abi::Fd& file) {
    const auto kind = file ? dataplane::MemoryFile::examine(file) : std::nullopt;
    for (size_t i = 0; i < extents_.size(); ++i) {
      const abi::RegionExtent& extent = extents_[i];
      if (extent.kind != ExtentKind::kShared || extent.length == 0) continue;
      // The file is missing if the daemon is out of descriptors.
      if (!file) return CopyReason::kLimit;
      if (!kind || !kind->holds(extent.source, extent.length)) return CopyReason::kSharedMapping;
      pages_[i] = dataplane::MappedPages::map(file, *kind, extent.source, extent.length);
      if (!pages_[i]) return errno == ENOMEM ? CopyReason::kLimit : CopyReason::kSharedMapping;
    }
    return std::nullopt;
  }

  std::span<const abi::RegionExtent> extents_;
  std::vector<std::shared_ptr<const dataplane::MappedPages>> pages_;  ///< for each extent
  std::optional<CopyReason> refusal_;
};

/// Why the bytes that a registration's list leaves out are copied.
CopyReason reason_for_gaps(const abi::RegisterRegion& region, config::DmaMode mode) {
  if ((region.access & IBV_ACCESS_ON_DEMAND) != 0) return CopyReason::kOnDemand;
  return mode == config::DmaMode::kMapped ? CopyReason::kPartialPage : CopyReason::kCopyMode;
}

}  // namespace

std::span<const abi::RegionExtent> extents_in(const abi::ExtentList& list) {
  if (list.count > list.extents.size()) throw abi::Error(EINVAL, "a list has too many extents");
  return std::span(list.extents).first(list.count);
}

abi::RegisterExtents::Reply register_region(const Services& services, Context& context,
                                            const abi::RegisterRegion& region,
                                            std::span<const abi::RegionExtent> extents,
                                            const abi::Fd& file) {
  if (region.is_null != 0 && !extents.empty()) {
    throw abi::Error(EINVAL, "only a plain region has extents");
  }
  const MappedList list(extents, file, services.dma);
  const std::optional<CopyReason> refusal = list.refusal(region.access);

  std::vector<ExtentMap::Entry> entries;
  const auto copy_in_place = [&](uint64_t offset, uint64_t length, CopyReason reason) {
    const uint64_t address = region.address + offset;
    entries.push_back({address, length, address, ExtentKind::kCopied, reason});
  };
  copy_in_place(0, region.length, reason_for_gaps(region, services.dma));
  for (const abi::RegionExtent& extent : extents) {
    if (extent.kind == ExtentKind::kShared && refusal) {
      copy_in_place(extent.offset, extent.length, *refusal);
    }
  }
  std::ranges::move(list.entries_for(region.address, region.length, region.access),
                    std::back_inserter(entries));

  const abi::Created created = services.loop.call([&] {
    context.check_alive();
    return context.handle(region, entries);
  });
  return {created, refusal ? 0U : 1U};
}

abi::RegisterFile::Reply register_file(const Services& services, Context& context,
                                       const abi::RegisterFile& command, const abi::Fd& file) {
  const abi::RegisterRegion& region = command.region;
  auto kind = dataplane::MemoryFile::examine(file);
  if (!kind) kind = dataplane::MemoryFile::examine_dmabuf(file);
  if (!kind || region.length == 0 || !kind->holds(region.address, region.length)) return {};
  const auto pages = dataplane::MappedPages::map(file, *kind, region.address, region.length);
  if (!pages || ((region.access & IBV_ACCESS_LOCAL_WRITE) != 0 && !pages->is_writable())) return {};
  const ExtentMap::Entry whole{.address = region.address,
                               .length = region.length,
                               .source = reinterpret_cast<uint64_t>(pages->memory()),
                               .kind = ExtentKind::kShared,
                               .guard = pages->guard(),
                               .mapping = pages,
                               .is_lasting = true};
  return services.loop.call([&]() -> abi::RegisterFile::Reply {
    context.check_alive();
    return {context.handle(command, {&whole, 1}), 1};
  });
}

abi::SetExtents::Reply set_extents(const Services& services, Context& context,
                                   const abi::SetExtents& command, const abi::Fd& file) {
  // The bytes are about to be something else, so a failure must not leave them as they were. The
  // region is lost in the call that fails, since no packet may see it half changed.
  std::optional<MappedList> list;
  std::exception_ptr failure;
  try {
    list.emplace(extents_in(command.list), file, services.dma);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  return services.loop.call([&]() -> abi::SetExtents::Reply {
    transport::MemoryKey& region = context.own_region(command.region);
    const transport::Grant& grant = region.grant();
    try {
      if (!list) std::rethrow_exception(failure);
      region.set_extents(list->entries_for(grant.address, grant.length, grant.access));
      return {list->refusal(grant.access) ? 0U : 1U};
    } catch (const abi::Error& error) {
      region.lose();
      throw abi::Error(error.code(), fmt::format("the memory of key {:#x} is lost, because {}",
                                                 region.key(), error.what()));
    } catch (const std::bad_alloc&) {
      region.lose();
      throw;
    }
  });
}

}  // namespace urnic::ctrl
