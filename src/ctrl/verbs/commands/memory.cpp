// The commands for domains, windows and device memory, and the one that holds memory.

#include <sys/stat.h>

#include "abi/memory_commands.h"
#include "ctrl/verbs/commands/commands.h"
#include "ctrl/verbs/writes_in_order.h"

namespace urnic::ctrl {
namespace {

using transport::MemoryKey;
using transport::ProtectionDomain;

abi::Created alloc_pd(Context& context, const abi::AllocPd& /*command*/) {
  return context.add(
      {context.adapter().reserve(Resource::kPd),
       std::make_shared<ProtectionDomain>(ProtectionDomain{context.memory().ordinary})});
}

abi::Created open_xrcd(Session& session, const abi::OpenXrcd& command) {
  Context& context = session.context();
  abi::Fd file = session.fds.take(0);
  // It may be on a file system that is slow to answer, so it is asked outside the control lock.
  struct stat status{};
  if (file) abi::checked(::fstat(file.get(), &status), "cannot identify the XRC domain's file");
  return session.locked([&] {
    context.check_alive();
    context.group()->prepare_for_xrc();
    auto reservation = context.adapter().reserve(Resource::kXrcd);
    auto domain =
        context.adapter().open_xrc_domain(file, {status.st_dev, status.st_ino}, command.open_flags);
    context.group()->note_xrc_domain(*domain);
    return context.add({std::move(reservation), std::move(domain)});
  });
}

abi::Created alloc_window(Context& context, const abi::AllocWindow& command) {
  if (command.type != IBV_MW_TYPE_1 && command.type != IBV_MW_TYPE_2) {
    throw abi::Error(EINVAL, "a memory window is of type 1 or type 2");
  }
  const auto kind =
      command.type == IBV_MW_TYPE_1 ? MemoryKey::Kind::kWindowType1 : MemoryKey::Kind::kWindowType2;
  transport::Grant grant{context.get<ProtectionDomain>(command.pd)};
  ObjectEntry entry{context.adapter().reserve(Resource::kWindow)};
  context.group()->prepare_for_windows();
  uint32_t key = 0;
  // A bind changes the key, so it is read where none can be under way.
  context.device().lcores()[context.group()->only_lcore().value()].call([&] {
    entry.object =
        std::make_shared<MemoryKey>(context.device().tables().keys, kind, std::move(grant));
    key = entry.as<MemoryKey>()->key();
  });
  return context.add(std::move(entry), key);
}

abi::Created alloc_device_memory(Context& context, const abi::AllocDeviceMemory& command) {
  if (command.length == 0 || command.length > abi::kMaxDeviceMemoryBytes) {
    throw abi::Error(EINVAL, "device memory comes in sizes from 1 to " +
                                 std::to_string(abi::kMaxDeviceMemoryBytes) + " bytes");
  }
  return context.add({context.adapter().reserve(Resource::kDeviceMemory, command.length),
                      std::make_shared<DeviceMemory>(context.adapter(), command.length)});
}

abi::Done hold_memory(Session& session, const abi::HoldMemory& command) {
  session.locked([&] {
    const std::shared_ptr<ContextGroup>& group = session.context().group();
    if (command.is_held == 0) {
      if (session.held_group) std::exchange(session.held_group, nullptr)->release();
    } else if (!session.held_group) {
      // No late write could land during the hold, in which its QP or its region may go.
      const WritesInOrder in_order(*group, session.context().check());
      group->hold();
      session.held_group = group;
    }
  });
  return {};
}

}  // namespace

std::span<const VerbCommand> memory_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<alloc_pd>("alloc_pd"),     command_row<open_xrcd>("open_xrcd"),
      command_row<alloc_window>("alloc_mw"), command_row<alloc_device_memory>("alloc_dm"),
      command_row<hold_memory>(""),
  };
  return kRows;
}

}  // namespace urnic::ctrl
