// The connection manager of one port: it finds the connection that each message is for, and makes
// one for each new request.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "mad/cm/connection.h"

namespace urnic::mad {

class ConnectionManager {
 public:
  /// This includes closing connections. Beyond it, requests from the network go unanswered.
  static constexpr size_t kMaxConnections = size_t{1} << 17;

  /// Releasing the last copy ends the connection. That must happen before the manager is destroyed.
  using Owned = std::shared_ptr<Connection>;

  enum class Admission : uint8_t {
    kTaken,
    kNoListener,
    kRefused,  ///< there is a listener, but for another address or kind of connection
    kBusy,     ///< nothing is sent, so the peer asks again later
  };

  struct Setup {
    uint64_t guid = 0;
    uint32_t first_id = 1;  ///< random, so that a restarted daemon does not repeat its ids
    uint8_t ack_delay = 0;
    BroadcastGroup broadcast;
  };

  /// Called for each new request. It keeps a copy of each connection that it accepts.
  using Listener = std::function<Admission(const Owned&)>;

  ConnectionManager(Agent& agent, Setup setup);

  void listen(Listener listener) { listener_ = std::move(listener); }
  /// The largest path MTU that a request may propose, as an ibv_mtu.
  void set_mtu(uint8_t mtu) { setup_.broadcast.mtu = mtu; }
  /// The path has the service id.
  Owned connect(const Peer& peer, const PathRecord& path, Transport transport, Offer offer,
                Connection::Observer observer);

  [[nodiscard]] size_t size() const { return connections_.size(); }

 private:
  friend class Connection;

  using RequestKey = std::pair<std::array<uint8_t, 16>, uint32_t>;
  using QpKey = std::pair<uint64_t, wire::Qpn>;

  Owned create(const Peer& peer, const PathRecord& path, Transport transport);
  void handle(const Received& received);
  void handle_request(const Received& received);
  void handle_sidr_request(const Received& received);
  void handle_reply(const Received& received);
  void handle_reject(const Received& received);
  void handle_disconnect(const Received& received);
  /// True if the request needs nothing more: it is a repeat, or there is no room for it.
  bool handle_repeat_or_overload(const Received& received, uint32_t sender_id);
  void admit(const Owned& connection);
  template <typename Body>
  void answer(const Received& received, const Body& body);

  /// Null unless the message comes from that connection's peer.
  Connection* find(const Received& received, uint32_t id);
  Connection* find(const Received& received, const cm::Ids& ids);
  /// False if another connection has the same remote QP. That connection is stale, and is ended.
  bool claim_qp(Connection& connection);
  void forget_qp(const Connection& connection);
  void forget(Connection& connection);

  Agent& agent_;
  Setup setup_;
  Listener listener_;
  std::unordered_map<uint32_t, Connection> connections_;
  std::map<RequestKey, Connection*> by_request_;
  std::map<QpKey, Connection*> by_remote_qp_;
  uint32_t next_id_;
  Hold service_;
};

}  // namespace urnic::mad
