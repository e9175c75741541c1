#include "transport/queue_pair.h"

#include <utility>

#include "transport/qp_transitions.h"

namespace urnic::transport {
namespace {

wire::Service service_of(ibv_qp_type type) {
  switch (type) {
    case IBV_QPT_RC: return wire::Service::kRc;
    case IBV_QPT_UC: return wire::Service::kUc;
    case IBV_QPT_XRC_SEND:
    case IBV_QPT_XRC_RECV: return wire::Service::kXrc;
    default: return wire::Service::kUd;
  }
}

}  // namespace

QueuePair::QueuePair(Engine& engine, Setup setup)
    : engine_(&engine),
      setup_(std::move(setup)),
      service_(service_of(setup_.type)),
      sender_(*this, std::move(setup_.send_memory), setup_.type) {
  if (service_ != wire::Service::kUd) part_.emplace<ConnectedPart>(*this, service_);
  if (type() == IBV_QPT_XRC_RECV) memory_hold_ = std::make_shared<MemoryHold>();
  reset();
  number_ = wire::Qpn{engine_->tables().qps.add(*this, engine_->index())};
}

QueuePair::~QueuePair() {
  engine_->tables().note_departure(sketch());
  if (ConnectedPart* part = connected()) part->disconnect();
  engine_->withdraw(*this);
  engine_->tables().qps.remove(value_of(number_));
}

void QueuePair::move_to(Engine& engine) {
  if (ConnectedPart* part = connected()) part->move_to(engine);
  engine_->withdraw(*this);
  engine_ = &engine;
  engine_->tables().qps.set_owner(value_of(number_), engine_->index());
  engine_->catch_up(*this);
}

void QueuePair::set_check(const std::shared_ptr<ContextCheck>& check) {
  if (!check || check_) return;
  check_ = check;
  ConnectedPart* part = connected();
  if (part != nullptr && check->reorders_writes()) part->responder().allow_late_writes();
}

void QueuePair::check_modify(const ibv_qp_attr& wanted, uint32_t mask) const {
  modified(type(), attributes_, wanted, mask, engine_->port());
}

void QueuePair::modify(const ibv_qp_attr& wanted, uint32_t mask, const wire::MacAddress& peer_mac) {
  const ibv_qp_state from = state();
  attributes_ = modified(type(), attributes_, wanted, mask, engine_->port());
  if (ConnectedPart* part = connected()) part->update_path(mask, peer_mac);
  if (state() != from || state() == IBV_QPS_RESET) enter_state(from);
  engine_->settle();
}

void QueuePair::enter_state(ibv_qp_state from) {
  switch (state()) {
    case IBV_QPS_RESET: return reset();
    case IBV_QPS_RTR:
      if (ConnectedPart* part = connected()) part->responder().start(wire::Psn(attributes_.rq_psn));
      return;
    case IBV_QPS_RTS: return enter_ready_to_send(from);
    case IBV_QPS_SQD: attributes_.sq_draining = 1; return announce_if_drained();
    case IBV_QPS_ERR: return enter_error();
    default: return;
  }
}

void QueuePair::enter_ready_to_send(ibv_qp_state from) {
  ConnectedPart* part = connected();
  if (from == IBV_QPS_RTR) {
    first_send_psn_ = wire::Psn(attributes_.sq_psn);
    if (part != nullptr) {
      part->requester().start(first_send_psn_);
    } else {
      std::get<DatagramPart>(part_).start(first_send_psn_);
    }
  } else if (from == IBV_QPS_SQE) {
    // What was posted before this moment is flushed, even if its doorbell is still on the way.
    sender_.flush();
    if (part != nullptr) part->requester().start(part->requester().horizon());
  }
  attributes_.sq_draining = attributes_.en_sqd_async_notify = 0;
  engine_->scheduler().schedule(*this);
}

/// After a send has failed. UC and UD go on receiving, and can be moved back to RTS.
void QueuePair::enter_send_error() {
  if (state() == IBV_QPS_ERR) return;
  if (is_reliable() || type() == IBV_QPT_RAW_PACKET) return enter_error();
  attributes_.qp_state = IBV_QPS_SQE;
  attributes_.sq_draining = 0;
  flush();
}

void QueuePair::enter_error() {
  if (ConnectedPart* part = connected()) part->stop();
  attributes_.qp_state = IBV_QPS_ERR;
  attributes_.sq_draining = 0;
  receiver_.abort(Fault::kNone);
  if (receiver_.has_own_queue()) {
    setup_.receives->watch_posts(true);
  } else if (setup_.receives) {
    engine_->completions().add_event(*this, IBV_EVENT_QP_LAST_WQE_REACHED);
  }
  flush();
}

void QueuePair::reset() {
  ConnectedPart* part = connected();
  if (part != nullptr) part->disconnect();
  hold_waiter_.leave();
  engine_->withdraw(*this);
  attributes_ = {.qp_state = IBV_QPS_RESET, .path_mtu = engine_->port().active_mtu()};
  ++incarnation_;
  send_queue().reset();
  send_queue().await_doorbell();
  receiver_.reset();
  if (part != nullptr) return part->reset();
  std::get<DatagramPart>(part_).start({});
}

void QueuePair::announce_if_drained() {
  const ConnectedPart* part = connected();
  if (part != nullptr && !part->requester().is_drained()) return;
  attributes_.sq_draining = 0;
  if (attributes_.en_sqd_async_notify != 0)
    engine_->completions().add_event(*this, IBV_EVENT_SQ_DRAINED);
}

/// Completes what is posted to the queues that have stopped.
void QueuePair::flush() {
  if (state() == IBV_QPS_ERR || state() == IBV_QPS_SQE) sender_.flush();
  if (state() == IBV_QPS_ERR) receiver_.flush();
}

ibv_qp_attr QueuePair::query() const {
  ibv_qp_attr result = attributes_;
  result.cur_qp_state = state();
  result.cap = setup_.cap;
  if (const ConnectedPart* part = connected()) {
    result.sq_psn = part->requester().horizon().value();
    result.rq_psn = part->responder().expected().value();
  } else {
    result.sq_psn = std::get<DatagramPart>(part_).next_psn().value();
  }
  return result;
}

wire::Psn QueuePair::unacknowledged_psn() const {
  if (const ConnectedPart* part = connected()) return part->requester().unacknowledged();
  return std::get<DatagramPart>(part_).next_psn();
}

QpSketch QueuePair::sketch() const {
  const ConnectedPart* part = connected();
  return {.number = number_,
          .incarnation = incarnation_,
          .type = type(),
          .state = state(),
          .recipient = recipient_,
          .address = part != nullptr ? part->path().own_address : wire::IpAddress{},
          .peer_address = part != nullptr ? part->path().peer_address : wire::IpAddress{},
          .peer_number = wire::Qpn{attributes_.dest_qp_num},
          .mtu_bytes = bytes_of(attributes_.path_mtu),
          .first_send_psn = first_send_psn_,
          .first_receive_psn = wire::Psn(attributes_.rq_psn),
          .timeout = attributes_.timeout,
          .retry_count = attributes_.retry_cnt,
          .rnr_retry = attributes_.rnr_retry,
          .has_srq = !receiver_.has_own_queue()};
}

void QueuePair::handle_packet(const wire::RocePacket& packet, uint32_t flow_tag) {
  const wire::OpcodeInfo& info = *packet.info;
  if (engine_->has_holds()) [[unlikely]] {
    MemoryHold* through_srq =
        info.xrceth != 0 ? receiver_.hold_on_srq(packet.xrceth().srq_number.get()) : nullptr;
    if (hold_waiter_.wait_if_held(through_srq))
      return hold_waiter_.awaited()->keep(*this, packet, flow_tag);
  }
  activity_.received.add(packet.datagram.size());
  ConnectedPart* part = connected();
  if (info.service == wire::Service::kCnp) {
    return part != nullptr ? part->handle_cnp(packet) : count(Counter::kCnpIgnored);
  }
  const bool is_marked = packet.met_congestion();
  if (is_marked) count(Counter::kEcnMarked);
  const ibv_qp_type wrong_half = info.is_response() ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND;
  if (info.service != service_ || type() == wrong_half || type() == IBV_QPT_RAW_PACKET) {
    return count(Counter::kDropWrongService);
  }
  if (!(info.is_response() ? can_send() : can_receive())) {
    return failures_.drop_stray(packet, Counter::kDropQpNotReady);
  }
  if (!wire::pkeys_match(wire::kDefaultPkey, packet.bth->pkey.get())) {
    return count(Counter::kDropBadPkey);
  }
  if (part != nullptr) return part->handle_packet(packet, flow_tag, is_marked);
  std::get<DatagramPart>(part_).handle_packet(packet, flow_tag);
}

uint32_t QueuePair::continue_run(const wire::RocePacket& accepted, PacketRun& run) {
  ConnectedPart* part = connected();
  // The accepted packet may have been kept for a hold, or have stopped the QP.
  if (part == nullptr || hold_waiter_.awaited() != nullptr || !can_receive() ||
      accepted.met_congestion()) {
    return 0;
  }
  const uint32_t taken = accepted.info->is_response()
                             ? part->requester().continue_run(accepted, run)
                             : part->responder().continue_run(accepted, run);
  activity_.received.add(accepted.datagram.size(), taken);
  return taken;
}

void QueuePair::handle_timeout() {
  if (engine_->has_holds() && hold_waiter_.wait_if_held()) return;
  if (ConnectedPart* part = connected()) part->handle_timeout();
}

bool QueuePair::transmit(TxBatch& batch, uint32_t budget) {
  ConnectedPart* part = connected();
  if (engine_->has_holds() &&
      hold_waiter_.wait_if_held(part != nullptr ? part->replies().hold_on_sources() : nullptr)) {
    return false;
  }
  if (!can_send()) flush();
  const bool has_more = part != nullptr ? part->transmit(batch, budget)
                                        : std::get<DatagramPart>(part_).transmit(batch, budget);
  if (!has_more) return !send_queue().await_doorbell();
  send_queue().waive_doorbell();
  return part == nullptr || !part->postpone_turn();
}

void QueuePair::transmit_acknowledgement(TxBatch& batch) {
  // It would acknowledge the bytes that the stalled copy has yet to place.
  if (engine_->has_holds() && memory_hold_->is_stalled() && hold_waiter_.wait_if_held()) return;
  if (ConnectedPart* part = connected()) part->transmit_acknowledgement(batch);
}

}  // namespace urnic::transport
