// The commands behind the files that stand in for the kernel's: sysfs, netlink, rdma_cm and umad.

#include "ctrl/files/sysfs_tree.h"
#include "ctrl/netlink/nldev.h"
#include "ctrl/verbs/commands/commands.h"

namespace urnic::ctrl {
namespace {

abi::LookUpFile::Reply look_up_file(Session& session, const abi::LookUpFile& command) {
  return session.services.sysfs.look_up(command);
}

abi::NetlinkRequest::Reply answer_netlink(Session& session, const abi::NetlinkRequest& command) {
  netlink::Answer answer = netlink::answer_request(command, session.client, session.services);
  session.fds.to_send.push_back(std::move(answer.messages));
  return {answer.answerer};
}

template <typename Command>
typename Command::Reply use_management_file(Session& session, const Command& command) {
  if (Command::kOp == abi::Op::kOpenMadPort) session.client.require_operator("access to QP1");
  return session.locked([&] {
    if (!session.management) session.management.emplace(session.services, session.client.process);
    ManagementClient& files = *session.management;
    if constexpr (requires { files.handle(command); }) {
      return files.handle(command);
    } else {
      return files.handle(command, session.fds);
    }
  });
}

}  // namespace

std::span<const VerbCommand> file_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<look_up_file>(""),
      command_row<answer_netlink>(""),
      command_row<use_management_file<abi::OpenCmChannel>>("rdma_cm"),
      command_row<use_management_file<abi::CmCommand>>("rdma_cm"),
      command_row<use_management_file<abi::OpenMadPort>>("umad"),
      command_row<use_management_file<abi::RegisterAgent>>("umad"),
      command_row<use_management_file<abi::UnregisterAgent>>("umad"),
      command_row<use_management_file<abi::SendMad>>("umad"),
      command_row<use_management_file<abi::CloseFile>>(""),
  };
  return kRows;
}

}  // namespace urnic::ctrl
