// One process's open rdma_cm and umad files. It is for the holder of the control lock.
#pragma once

#include "ctrl/files/umad_port.h"
#include "ctrl/rdmacm/cm_client.h"
#include "ctrl/services.h"
#include "ctrl/verbs/descriptors.h"

namespace urnic::ctrl {

class ManagementClient {
 public:
  ManagementClient(const Services& services, const ucred& process)
      : adapters_(services.adapters), cm_(services.cm, process) {}

  abi::Created handle(const abi::OpenCmChannel& /*command*/, Descriptors& fds) {
    fds.to_send.push_back(cm_.open_channel(++last_handle_));
    return {last_handle_};
  }
  abi::CmCommand::Reply handle(const abi::CmCommand& command) { return cm_.execute(command); }

  abi::Created handle(const abi::OpenMadPort& command, Descriptors& fds) {
    constexpr size_t kMaxPorts = 256;
    if (command.index >= adapters_.size()) throw abi::Error(ENOENT, "there is no such umad device");
    if (ports_.size() >= kMaxPorts)
      throw abi::Error(EMFILE, "a process has at most 256 umad files open");
    auto [own_end, program_end] = make_socket_pair(SOCK_SEQPACKET);
    ports_.try_emplace(++last_handle_, *adapters_[command.index], std::move(own_end));
    fds.to_send.push_back(std::move(program_end));
    return {last_handle_};
  }
  abi::Created handle(const abi::RegisterAgent& command) {
    return {port(command.port).register_agent(command)};
  }
  abi::Done handle(const abi::UnregisterAgent& command) {
    port(command.port).unregister_agent(command.agent);
    return {};
  }
  abi::Done handle(const abi::SendMad& command) {
    port(command.port)
        .send({command.bytes.data(), std::min<size_t>(command.size, command.bytes.size())});
    return {};
  }

  abi::Done handle(const abi::CloseFile& command) {
    if (!cm_.close_channel(command.handle)) ports_.erase(command.handle);
    return {};
  }

 private:
  MadPort& port(abi::Handle handle) {
    const auto found = ports_.find(handle);
    if (found == ports_.end()) throw abi::Error(EBADF, "that umad file is not open");
    return found->second;
  }

  const Adapters& adapters_;
  CmClient cm_;
  std::map<abi::Handle, MadPort> ports_;
  abi::Handle last_handle_ = 0;
};

}  // namespace urnic::ctrl
