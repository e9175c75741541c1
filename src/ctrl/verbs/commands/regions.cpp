// The commands that say where a region's bytes are. They check the lists and map the files before
// they take the control lock.

#include <fmt/format.h>

#include "abi/memory_commands.h"
#include "ctrl/verbs/commands/commands.h"
#include "ctrl/verbs/writes_in_order.h"
#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {
namespace {

using abi::CopyReason;
using transport::ExtentKind;
using transport::ExtentMap;
using transport::MemoryKey;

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

std::span<const abi::RegionExtent> extents_in(const abi::ExtentList& list) {
  if (list.count > list.extents.size()) throw abi::Error(EINVAL, "a list has too many extents");
  return std::span(list.extents).first(list.count);
}

/// A region of the program's memory that was registered through this context.
MemoryKey& own_region(Context& context, abi::Handle handle) {
  MemoryKey& region = *context.get<MemoryKey>(handle);
  if (region.kind() != MemoryKey::Kind::kRegion || context.entry(handle).is_in_file) {
    throw abi::Error(EINVAL, "only a region of the program's memory can be changed");
  }
  // A copied extent names any address in the region's address space.
  if (!context.has_registered(region)) {
    throw abi::Error(EPERM, "only the process that registered a region can change it");
  }
  return region;
}

transport::Grant grant_for(Context& context, const abi::RegisterRegion& command) {
  const bool is_on_demand = (command.access & IBV_ACCESS_ON_DEMAND) != 0;
  return {context.get<transport::ProtectionDomain>(command.pd),
          command.address,
          command.length,
          command.iova,
          command.access,
          is_on_demand ? context.memory().on_demand : context.memory().ordinary};
}

void watch_if_reordered(const Context& context, MemoryKey& region) {
  if (context.check() && context.check()->reorders_writes() &&
      region.kind() == MemoryKey::Kind::kRegion &&
      (region.grant().access & IBV_ACCESS_RELAXED_ORDERING) != 0) {
    region.watch(context.check());
  }
}

abi::Created replace_region(Context& context, const abi::RegisterRegion& command,
                            std::span<const ExtentMap::Entry> extents) {
  transport::Grant grant = grant_for(context, command);
  MemoryKey& region = own_region(context, command.replaces);
  const WritesInOrder in_order(*context.group(), context.check());
  context.group()->call_exclusively([&] {
    if (region.weak_from_this().use_count() > 1)
      throw abi::Error(EBUSY, "a window is bound to the region");
    if (command.keeps_extents != 0) return region.change_access(std::move(grant));
    region.reregister(std::move(grant), extents);
  });
  watch_if_reordered(context, region);
  return {command.replaces, region.key()};
}

/// `extents` are applied in order, over a region that is all copied at its own address. No lcore
/// takes part.
abi::Created add_region(Context& context, const abi::RegisterRegion& command,
                        std::span<const ExtentMap::Entry> extents, bool is_in_file) {
  transport::Grant grant = grant_for(context, command);
  const auto device_memory = context.get_if_any<DeviceMemory>(command.device_memory);
  ExtentMap::Entry in_device_memory;
  if (device_memory) {
    in_device_memory = device_memory->extent(command.address, command.length);
    extents = {&in_device_memory, 1};
  }
  context.adapter().failures().count_call(InjectedFailures::Verb::kRegisterRegion);
  // The lease comes first, since lcores can find the key as soon as it is made.
  ObjectEntry entry{.lease = context.adapter().reserve(Resource::kRegion),
                    .also_holds = device_memory,
                    .is_in_file = is_in_file || device_memory != nullptr};
  const auto kind = command.is_null != 0 ? MemoryKey::Kind::kNullRegion : MemoryKey::Kind::kRegion;
  const auto region =
      std::make_shared<MemoryKey>(context.device().tables().keys, kind, std::move(grant), extents);
  entry.object = region;
  watch_if_reordered(context, *region);
  return context.add(std::move(entry), region->key());
}

abi::RegisterExtents::Reply register_list(Session& session, const abi::RegisterRegion& region,
                                          std::span<const abi::RegionExtent> extents,
                                          const abi::Fd& file) {
  Context& context = session.context();
  if (region.is_null != 0 && !extents.empty()) {
    throw abi::Error(EINVAL, "only a plain region has extents");
  }
  const MappedList list(extents, file, session.services.dma);
  const std::optional<CopyReason> refusal = list.refusal(region.access);

  std::vector<ExtentMap::Entry> entries;
  const auto copy_in_place = [&](uint64_t offset, uint64_t length, CopyReason reason) {
    const uint64_t address = region.address + offset;
    entries.push_back({address, length, address, ExtentKind::kCopied, reason});
  };
  copy_in_place(0, region.length, reason_for_gaps(region, session.services.dma));
  for (const abi::RegionExtent& extent : extents) {
    if (extent.kind == ExtentKind::kShared && refusal) {
      copy_in_place(extent.offset, extent.length, *refusal);
    }
  }
  std::ranges::move(list.entries_for(region.address, region.length, region.access),
                    std::back_inserter(entries));

  const abi::Created created = session.locked([&] {
    context.check_alive();
    if (region.replaces != 0) return replace_region(context, region, entries);
    return add_region(context, region, entries, /*is_in_file=*/false);
  });
  return {created, refusal ? 0U : 1U};
}

abi::Created register_region(Session& session, const abi::RegisterRegion& command) {
  return register_list(session, command, {}, {}).created;
}

abi::RegisterExtents::Reply register_extents(Session& session,
                                             const abi::RegisterExtents& command) {
  return register_list(session, command.region, extents_in(command.list),
                       session.fds.take_if_received(0));
}

abi::RegisterFile::Reply register_file(Session& session, const abi::RegisterFile& command) {
  Context& context = session.context();
  const abi::Fd file = session.fds.take_if_received(0);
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
  return session.locked([&]() -> abi::RegisterFile::Reply {
    context.check_alive();
    if (region.replaces != 0) throw abi::Error(EINVAL, "a region of a file cannot replace another");
    return {add_region(context, region, {&whole, 1}, /*is_in_file=*/true), 1};
  });
}

abi::SetExtents::Reply set_extents(Session& session, const abi::SetExtents& command) {
  Context& context = session.context();
  const abi::Fd file = session.fds.take_if_received(0);
  // The bytes are about to be something else, so a failure must not leave them as they were. The
  // region is lost in the call that fails, since no packet may see it half changed.
  std::optional<MappedList> list;
  std::exception_ptr failure;
  try {
    list.emplace(extents_in(command.list), file, session.services.dma);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const auto change = [&](MemoryKey& region) -> abi::SetExtents::Reply {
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
  };
  abi::SetExtents::Reply reply{};
  session.locked([&] {
    MemoryKey& region = own_region(context, command.region);
    context.group()->call_exclusively([&] { reply = change(region); });
  });
  return reply;
}

}  // namespace

std::span<const VerbCommand> region_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<register_region>("reg_mr"),
      command_row<register_extents>("reg_mr"),
      command_row<register_file>("reg_dmabuf_mr"),
      command_row<set_extents>("registered memory"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
