#include "mad/cm/connection_manager.h"

namespace urnic::mad {
namespace {

using State = Connection::State;

template <typename Map, typename Key>
void erase_if_own(Map& map, const Key& key, const Connection& connection) {
  const auto found = map.find(key);
  if (found != map.end() && found->second == &connection) map.erase(found);
}

/// The path that a request proposes, as the passive end sees it.
PathRecord path_of(const cm::Req& request) {
  const cm::Path& path = request.path;
  const uint8_t ack_timeout = path.ack_timeout >> 3;
  PathRecord record = PathRecord::between(
      path.receiver_gid, path.sender_gid,
      {.service_level = static_cast<uint8_t>(path.level >> 4),
       .flow_label = path.label_and_rate.get() >> 12,
       .hop_limit = path.hop_limit,
       .traffic_class = path.traffic_class,
       .mtu = static_cast<uint8_t>(request.mtu_and_rnr >> 4),
       .rate = static_cast<uint8_t>(path.label_and_rate.get() & 0x3f),
       .packet_lifetime = static_cast<uint8_t>(ack_timeout == 0 ? 0 : ack_timeout - 1)});
  record.service_id = request.service_id;
  return record;
}

}  // namespace

ConnectionManager::ConnectionManager(Agent& agent, Setup setup)
    : agent_(agent),
      setup_(setup),
      next_id_(setup.first_id),
      service_(agent
                   .serve({kClassCm, Agent::kAnyVersion, Agent::methods_of({kMethodSend}),
                           [this](const Received& received) { handle(received); }})
                   .value()) {}

ConnectionManager::Owned ConnectionManager::create(const Peer& peer, const PathRecord& path,
                                                   Transport transport) {
  while (next_id_ == 0 || connections_.contains(next_id_)) ++next_id_;
  const uint32_t id = next_id_++;
  Connection& connection =
      connections_.try_emplace(id, *this, id, peer, path, transport).first->second;
  return {&connection, [](Connection* owned) { owned->release(); }};
}

ConnectionManager::Owned ConnectionManager::connect(const Peer& peer, const PathRecord& path,
                                                    Transport transport, Offer offer,
                                                    Connection::Observer observer) {
  Owned connection = create(peer, path, transport);
  connection->observe(std::move(observer));
  connection->send_request(std::move(offer));
  return connection;
}

template <typename Body>
void ConnectionManager::answer(const Received& received, const Body& body) {
  agent_.send(received.peer, cm::message_of(received.message.header().transaction_id.get(), body));
}

Connection* ConnectionManager::find(const Received& received, uint32_t id) {
  const auto found = connections_.find(id);
  const bool from_peer =
      found != connections_.end() && found->second.peer_.remote == received.peer.remote;
  return from_peer ? &found->second : nullptr;
}

Connection* ConnectionManager::find(const Received& received, const cm::Ids& ids) {
  Connection* connection = find(received, ids.receiver.get());
  if (connection == nullptr || connection->transport_ == Transport::kUd) return nullptr;
  // Until the REP, the active end does not know the other's id.
  return connection->remote_id_ == 0 || connection->remote_id_ == ids.sender.get() ? connection
                                                                                   : nullptr;
}

void ConnectionManager::handle(const Received& received) {
  const Message& message = received.message;
  const uint16_t attribute = message.header().attribute.get();
  if (attribute == cm::Req::kAttribute) return handle_request(received);
  if (message.header().class_version != cm::kVersion) return;

  const auto ids = cm::body_of<cm::Ids>(message);
  Connection* connection = find(received, ids);
  switch (attribute) {
    case cm::Rep::kAttribute: return handle_reply(received);
    case cm::Rej::kAttribute: return handle_reject(received);
    case cm::Dreq::kAttribute: return handle_disconnect(received);
    case cm::SidrReq::kAttribute: return handle_sidr_request(received);
    case cm::SidrRep::kAttribute:
      connection = find(received, ids.sender.get());
      if (connection != nullptr && connection->transport_ == Transport::kUd) {
        connection->handle_sidr_reply(cm::body_of<cm::SidrRep>(message));
      }
      return;
    case cm::Mra::kAttribute:
      if (connection != nullptr) connection->handle_mra(cm::body_of<cm::Mra>(message));
      return;
    case cm::Rtu::kAttribute:
      if (connection == nullptr) return;
      // A peer that has missed our REJ has no timer left running, so the REJ is sent again.
      if (connection->state_ == State::kAnswered)
        agent_.send(connection->peer_, connection->last_sent_);
      connection->establish();
      return;
    case cm::Drep::kAttribute:
      if (connection != nullptr && connection->state_ == State::kDisconnectSent)
        connection->handle_disconnect();
      return;
    default: return;
  }
}

bool ConnectionManager::handle_repeat_or_overload(const Received& received, uint32_t sender_id) {
  const auto known = by_request_.find({received.peer.remote.bytes, sender_id});
  if (known != by_request_.end()) known->second->handle_repeated_request();
  return known != by_request_.end() || connections_.size() >= kMaxConnections;
}

void ConnectionManager::handle_request(const Received& received) {
  const Header& header = received.message.header();
  const auto request = cm::body_of<cm::Req>(received.message);
  if (handle_repeat_or_overload(received, request.sender.get())) return;
  const auto refuse = [&](cm::Reason reason) {
    answer(received, cm::Rej{{Be32(0), request.sender}, cm::Subject::kRequest, 0, Be16(reason)});
  };
  const PathRecord path = path_of(request);
  const auto transport = static_cast<Transport>(request.timeout_transport_flow >> 1 & 3);
  if (header.class_version != cm::kVersion) return refuse(cm::kBadClassVersion);
  const bool is_unknown_extension =
      transport == Transport::kXrc && (request.retries_srq_extended & 7) != cm::kExtendedXrc;
  if (transport == Transport::kRd || is_unknown_extension) return refuse(cm::kBadTransport);
  if (path.source != received.peer.local || path.destination != received.peer.remote)
    return refuse(cm::kBadGid);
  if (path.mtu.value() == 0 || path.mtu.value() > setup_.broadcast.mtu) return refuse(cm::kBadMtu);

  const Owned connection = create(received.peer, path, transport);
  connection->take_request(request, header);
  admit(connection);
}

void ConnectionManager::handle_sidr_request(const Received& received) {
  const auto request = cm::body_of<cm::SidrReq>(received.message);
  if (handle_repeat_or_overload(received, request.request_id.get())) return;
  PathRecord path =
      PathRecord::between(received.peer.local, received.peer.remote, setup_.broadcast);
  path.service_id = request.service_id;
  const Owned connection = create(received.peer, path, Transport::kUd);
  connection->take_request(request, received.message.header().transaction_id.get());
  admit(connection);
}

void ConnectionManager::admit(const Owned& connection) {
  by_request_[{connection->peer_.remote.bytes, connection->remote_id_}] = connection.get();
  if (connection->transport_ != Transport::kUd && !claim_qp(*connection)) {
    connection->reject(cm::kStale);
    return;
  }
  const Admission admission = listener_ ? listener_(connection) : Admission::kNoListener;
  if (admission == Admission::kTaken) return;
  if (admission == Admission::kNoListener) connection->reject(cm::kNoListener);
  if (admission == Admission::kRefused) connection->reject(cm::kByApplication);
  // Nothing is kept, so a stream of such requests costs no memory.
  connection->close();
}

void ConnectionManager::handle_reply(const Received& received) {
  const auto reply = cm::body_of<cm::Rep>(received.message);
  if (Connection* connection = find(received, reply.ids))
    return connection->handle_reply(reply, received.message.header());
  answer(received,
         cm::Rej{
             {reply.ids.receiver, reply.ids.sender}, cm::Subject::kReply, 0, Be16(cm::kBadCommId)});
}

void ConnectionManager::handle_reject(const Received& received) {
  const auto reject = cm::body_of<cm::Rej>(received.message);
  Connection* connection = find(received, reject.ids);
  // An end that gives up before any answer does not know our id.
  if (reject.ids.receiver.get() == 0) {
    const auto known = by_request_.find({received.peer.remote.bytes, reject.ids.sender.get()});
    if (known != by_request_.end()) connection = known->second;
  }
  if (connection != nullptr && connection->transport_ != Transport::kUd) {
    connection->handle_reject(reject);
  }
}

void ConnectionManager::handle_disconnect(const Received& received) {
  const auto request = cm::body_of<cm::Dreq>(received.message);
  Connection* connection = find(received, request.ids);
  if (connection != nullptr && request.receiver_qpn.get() != value_of(connection->local_.qpn))
    return;
  answer(received, cm::Drep{{request.ids.receiver, request.ids.sender}});
  if (connection != nullptr) connection->handle_disconnect();
}

bool ConnectionManager::claim_qp(Connection& connection) {
  const auto [position, is_new] =
      by_remote_qp_.try_emplace({connection.remote_guid_, connection.remote_.qpn}, &connection);
  // The peer's next request must not depend on whether this DREQ arrives.
  if (!is_new && position->second->disconnect()) by_remote_qp_.erase(position);
  return is_new;
}

void ConnectionManager::forget_qp(const Connection& connection) {
  erase_if_own(by_remote_qp_, QpKey{connection.remote_guid_, connection.remote_.qpn}, connection);
}

void ConnectionManager::forget(Connection& connection) {
  forget_qp(connection);
  erase_if_own(by_request_, RequestKey{connection.peer_.remote.bytes, connection.remote_id_},
               connection);
  if (connection.released_) connections_.erase(uint32_t{connection.id_});
}

}  // namespace urnic::mad
