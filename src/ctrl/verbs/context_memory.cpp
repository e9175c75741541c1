// A context's domains, regions and windows.

#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

using transport::MemoryKey;
using transport::ProtectionDomain;

abi::Created Context::handle(const abi::AllocPd& /*command*/) {
  return add({adapter_.reserve(Resource::kPd),
              std::make_shared<ProtectionDomain>(ProtectionDomain{memory_.ordinary})});
}

abi::Created Context::handle(const abi::OpenXrcd& command, Descriptors& fds) {
  abi::Fd file = fds.take(0);
  // In a shared domain, one program's QP fills another's queues, so all are on one lcore.
  if (file) {
    for (Context* member : *group_) member->move_to_lcore(0);
  }
  return add({adapter_.reserve(Resource::kXrcd),
              adapter_.open_xrc_domain(std::move(file), command.open_flags)});
}

abi::Created Context::handle(const abi::RegisterRegion& command,
                             std::span<const transport::ExtentMap::Entry> extents) {
  const bool is_on_demand = (command.access & IBV_ACCESS_ON_DEMAND) != 0;
  transport::Grant grant{get<ProtectionDomain>(command.pd),
                         command.address,
                         command.length,
                         command.iova,
                         command.access,
                         is_on_demand ? memory_.on_demand : memory_.ordinary};
  if (command.replaces != 0) {
    MemoryKey& region = own_region(command.replaces);
    if (region.weak_from_this().use_count() > 1) {
      throw abi::Error(EBUSY, "a window is bound to the region");
    }
    if (command.keeps_extents != 0) {
      region.change_access(std::move(grant));
    } else {
      region.reregister(std::move(grant), extents);
    }
    return {command.replaces, region.key()};
  }
  const auto device_memory = get_if_any<DeviceMemory>(command.device_memory);
  transport::ExtentMap::Entry in_device_memory;
  if (device_memory) {
    in_device_memory = device_memory->extent(command.address, command.length);
    extents = {&in_device_memory, 1};
  }
  adapter_.faults().count_call(DeviceFaults::Verb::kRegisterRegion);
  const auto kind = command.is_null != 0 ? MemoryKey::Kind::kNullRegion : MemoryKey::Kind::kRegion;
  const auto region = std::make_shared<MemoryKey>(engine().keys(), kind, std::move(grant), extents);
  return add({.lease = adapter_.reserve(Resource::kRegion),
              .object = region,
              .also_holds = device_memory,
              .is_in_file = device_memory != nullptr},
             region->key());
}

abi::Created Context::handle(const abi::RegisterFile& command,
                             std::span<const transport::ExtentMap::Entry> extents) {
  if (command.region.replaces != 0) {
    throw abi::Error(EINVAL, "a region of a file cannot replace another");
  }
  const abi::Created created = handle(command.region, extents);
  entry(created.handle).is_in_file = true;
  return created;
}

MemoryKey& Context::own_region(abi::Handle handle) {
  MemoryKey& region = *get<MemoryKey>(handle);
  if (region.kind() != MemoryKey::Kind::kRegion || entry(handle).is_in_file) {
    throw abi::Error(EINVAL, "only a region of the program's memory can be changed");
  }
  // A copied extent names any address in the region's address space.
  if (region.grant().space != memory_.ordinary && region.grant().space != memory_.on_demand) {
    throw abi::Error(EPERM, "only the process that registered a region can change it");
  }
  return region;
}

abi::Created Context::handle(const abi::AllocWindow& command) {
  if (command.type != IBV_MW_TYPE_1 && command.type != IBV_MW_TYPE_2) {
    throw abi::Error(EINVAL, "a memory window is of type 1 or type 2");
  }
  const auto kind =
      command.type == IBV_MW_TYPE_1 ? MemoryKey::Kind::kWindowType1 : MemoryKey::Kind::kWindowType2;
  const auto window = std::make_shared<MemoryKey>(
      engine().keys(), kind, transport::Grant{get<ProtectionDomain>(command.pd)});
  return add({adapter_.reserve(Resource::kWindow), window}, window->key());
}

abi::Created Context::handle(const abi::AllocDeviceMemory& command) {
  if (command.length == 0 || command.length > abi::kMaxDeviceMemoryBytes) {
    throw abi::Error(EINVAL, "device memory comes in sizes from 1 to " +
                                 std::to_string(abi::kMaxDeviceMemoryBytes) + " bytes");
  }
  return add({adapter_.reserve(Resource::kDeviceMemory, command.length),
              std::make_shared<DeviceMemory>(adapter_, command.length)});
}

}  // namespace urnic::ctrl
