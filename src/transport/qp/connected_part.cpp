#include "transport/qp/connected_part.h"

#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {

void ConnectedPart::update_path(uint32_t mask, const wire::MacAddress& peer_mac) {
  const ibv_qp_attr& attributes = qp_.attributes();
  path_.mtu_bytes = bytes_of(attributes.path_mtu);
  path_.peer_number = wire::Qpn{attributes.dest_qp_num};
  if ((mask & IBV_QP_AV) == 0) return;

  const Port& port = qp_.engine().port();
  abi::AddressVector vector = port.vector_for(attributes.ah_attr);
  vector.mac = peer_mac.bytes;
  if (vector.flow_label == 0) {
    vector.udp_source_port =
        wire::udp_port_for(wire::flow_label_for(qp_.number(), path_.peer_number));
  }
  congestion_.connect(vector);
  path_.route = port.route_for(vector).value();
  if (const std::optional<wire::Trust> trust = qp_.engine().modelled_link()) {
    qp_.links().priority = path_.route.priority(*trust);
  }
  path_.own_address = port.gids[vector.source_gid_index];
  path_.peer_address = {vector.gid};
  if (qp_.is_reliable()) requester_.join_window(qp_.engine().window_for(path_.peer_address));
}

void ConnectedPart::move_to(Engine& engine) {
  responder_.move_late_write_to(engine);
  if (requester_.has_window()) requester_.join_window(engine.window_for(path_.peer_address));
}

void ConnectedPart::stop() {
  responder_.hasten_late_write();
  replies_.end_pause();
  requester_.release_window();
  congestion_.reset();
  if (replies_.is_pending()) qp_.engine().scheduler().schedule(qp_);
}

void ConnectedPart::disconnect() {
  responder_.end_late_write();
  replies_.hand_to_engine();
  requester_.join_window(nullptr);
}

void ConnectedPart::reset() {
  update_path(0, {});
  has_heard_from_peer_ = false;
  congestion_.reset();
  requester_.start({});
  responder_.start({});
}

void ConnectedPart::handle_cnp(const wire::RocePacket& packet) {
  if (!qp_.can_receive() || !path_.is_from_peer(packet) ||
      !wire::pkeys_match(wire::kDefaultPkey, packet.bth->pkey.get())) {
    return qp_.count(Counter::kCnpIgnored);
  }
  congestion_.handle_cnp();
}

void ConnectedPart::handle_packet(const wire::RocePacket& packet, uint32_t flow_tag,
                                  bool is_marked) {
  if (!path_.is_from_peer(packet))
    return qp_.failures().drop_stray(packet, Counter::kDropWrongPeer);
  // ACKs are not paced, so a CNP for one would slow only the peer's own requests.
  if (is_marked && packet.info->operation != wire::Operation::kAck) congestion_.handle_mark();
  if (packet.info->is_response()) return requester_.handle_response(packet);
  if (!std::exchange(has_heard_from_peer_, true) && qp_.state() == IBV_QPS_RTR) {
    qp_.engine().completions().add_event(qp_, IBV_EVENT_COMM_EST);
  }
  responder_.handle_request(packet, flow_tag);
}

void ConnectedPart::handle_timeout() {
  congestion_.handle_timeout();
  if (qp_.can_send()) requester_.handle_timeout();
  if (responder_.has_late_write()) responder_.handle_late_write_timer();
  if (replies_.is_paused()) replies_.handle_pause_timer();
}

bool ConnectedPart::transmit(TxBatch& batch, uint32_t budget) {
  budget = congestion_.allowance(budget);
  const uint32_t bytes_before = batch.bytes();
  // The two halves share the turn, so that neither a long READ nor a long WRITE holds up the other.
  requests_get_odd_packet_ = !requests_get_odd_packet_;
  const uint32_t reserved = (budget + (requests_get_odd_packet_ ? 1 : 0)) / 2;
  budget -= reserved;
  bool has_more = replies_.transmit(batch, budget);
  budget += reserved;

  const uint32_t frames_before = batch.size();
  if (qp_.can_send()) has_more |= requester_.transmit(batch, budget);
  budget -= batch.size() - frames_before;
  has_more |= replies_.transmit(batch, budget);
  congestion_.note_sent(batch.bytes() - bytes_before);
  return has_more;
}

void ConnectedPart::transmit_acknowledgement(TxBatch& batch) {
  congestion_.transmit_cnp(batch);
  if (batch.room() == 0) return qp_.engine().scheduler().schedule_acknowledgement(qp_);
  replies_.transmit_acknowledgement(batch);
}

}  // namespace urnic::transport
