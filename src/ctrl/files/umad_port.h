// One opening of a device's umad file: the agents that a program has registered on QP1, and its
// transactions. Each MAD for the program is one datagram, in the kernel's format. It is for the
// loop's thread.
#pragma once

#include <rdma/ib_user_mad.h>

#include <list>
#include <map>

#include "abi/management_commands.h"
#include "ctrl/adapter.h"

namespace urnic::ctrl {

class MadPort {
 public:
  MadPort(Adapter& adapter, abi::Fd socket);

  uint32_t register_agent(const abi::RegisterAgent& command);
  void unregister_agent(uint32_t id);
  /// `bytes` are an ib_user_mad_hdr and the message.
  void send(wire::Bytes bytes);

 private:
  struct Agent {
    uint32_t qp_number;
    mad::Hold service;
    std::list<mad::Hold> transactions;
  };

  Agent& agent(uint32_t id);
  [[nodiscard]] mad::Peer peer_of(const ib_user_mad_hdr& header, const mad::Message& message) const;
  void deliver(uint32_t id, const mad::Received& received);
  void pass_on(ib_user_mad_hdr header, wire::Bytes message);

  Adapter& adapter_;
  abi::Fd socket_;
  std::map<uint32_t, Agent> agents_;
};

}  // namespace urnic::ctrl
