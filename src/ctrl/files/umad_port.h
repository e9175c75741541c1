// One opening of a device's umad file: the agents that a program has registered on QP1, and its
// transactions. Each MAD for the program is one datagram, in the kernel's format. It is for the
// holder of the control lock.
//
// As in Linux, a reader that is behind loses only MADs that it did not ask for. The outcome of a
// transaction waits here while the socket is full, and until then the transaction counts as open.
#pragma once

#include <rdma/ib_user_mad.h>

#include <deque>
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
  using Datagram = std::vector<uint8_t>;

  struct Agent {
    uint32_t qp_number;
    mad::Hold service;
    std::list<mad::Hold> transactions;
  };

  Agent& agent(uint32_t id);
  [[nodiscard]] mad::Peer peer_of(const ib_user_mad_hdr& header, const mad::Message& message) const;
  [[nodiscard]] size_t open_transactions() const;
  [[nodiscard]] Datagram datagram_for(uint32_t id, const mad::Received& received) const;
  void deliver_request(const Datagram& request);
  void deliver_outcome(Datagram outcome);
  /// Writes the waiting outcomes that fit. If some are left, it tries again after `pause`.
  void flush_outcomes(mad::Time pause);
  /// False if the socket is full. A datagram that can never be written is dropped.
  bool try_write(const Datagram& datagram);

  Adapter& adapter_;
  abi::Fd socket_;
  std::map<uint32_t, Agent> agents_;
  std::deque<Datagram> outcomes_;  ///< responses and timeouts that the socket has not taken yet
  mad::Timer flush_timer_;
};

}  // namespace urnic::ctrl
