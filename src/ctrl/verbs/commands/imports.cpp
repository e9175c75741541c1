// The commands that share a context with other processes, and that import its domains, regions and
// device memory.

#include "abi/import_commands.h"
#include "ctrl/verbs/commands/commands.h"
#include "ctrl/verbs/exported_groups.h"

namespace urnic::ctrl {
namespace {

abi::Done export_context(Session& session, const abi::ExportContext& /*command*/) {
  session.fds.to_send.push_back(session.services.groups.start(session.context()));
  return {};
}

abi::FindContext::Reply find_context(Session& session, const abi::FindContext& /*command*/) {
  abi::FindContext::Reply found{};
  session.services.groups.adapter_of(session.fds.take(0))
      .verbs_name()
      .copy(found.device.data(), found.device.size() - 1);
  return found;
}

abi::Done import_context(Session& session, const abi::ImportContext& /*command*/) {
  session.services.groups.join(session.context(), session.fds.take(0));
  return {};
}

abi::Done import_pd(Context& context, const abi::ImportPd& command) {
  context.get<transport::ProtectionDomain>(command.pd);
  return {};
}

abi::QueryRegion::Reply query_region(Context& context, const abi::QueryRegion& command) {
  const ObjectEntry* entry = context.find(command.region);
  if (entry == nullptr) return {};
  const transport::MemoryKey& region = *entry->as<transport::MemoryKey>();
  if (entry->is_window())
    throw abi::Error(EINVAL, "a handle names a window where a region is needed");
  const transport::Grant& grant = region.grant();
  return {1, region.key(), grant.access, grant.length, grant.iova};
}

abi::ImportDeviceMemory::Reply import_device_memory(Session& session,
                                                    const abi::ImportDeviceMemory& command) {
  return session.locked([&]() -> abi::ImportDeviceMemory::Reply {
    session.context().check_alive();
    const DeviceMemory& memory = *session.context().get<DeviceMemory>(command.device_memory);
    session.fds.to_send.push_back(memory.copy_of_file());
    return {memory.bytes().size()};
  });
}

}  // namespace

std::span<const VerbCommand> import_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<export_context>("open_device"),   command_row<find_context>("import_device"),
      command_row<import_context>("import_device"), command_row<import_pd>("import_pd"),
      command_row<query_region>("import_mr"),       command_row<import_device_memory>("import_dm"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
