#include "transport/queue_pair.h"

#include <utility>

#include "transport/datagram.h"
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
      send_queue_(std::move(setup_.send_memory), setup_.type) {
  engine_->enrol(*this);
  reset();
  number_ = wire::Qpn{engine_->qps().add(*this)};
}

QueuePair::~QueuePair() {
  engine_->note_departure(sketch());
  replies_.hand_to_engine();
  requester_.stop();
  waiter_.leave();
  engine_->withdraw(*this);
  engine_->qps().remove(value_of(number_));
}

void QueuePair::move_to(Engine& engine) {
  requester_.stop();
  engine_->withdraw(*this);
  engine_ = &engine;
  if (requester_.has_window()) requester_.join(engine_->window_for(peer_address_));
  engine_->schedule_acknowledgement(*this);
  // A turn with nothing to send, or an early timer, does no harm.
  engine_->schedule(*this);
  engine_->wake_by(*this, engine_->now());
}

void QueuePair::check_modify(const ibv_qp_attr& wanted, uint32_t mask) const {
  modified(type(), attributes_, wanted, mask, engine_->port());
}

void QueuePair::modify(const ibv_qp_attr& wanted, uint32_t mask, const wire::MacAddress& peer_mac) {
  const ibv_qp_state from = state();
  attributes_ = modified(type(), attributes_, wanted, mask, engine_->port());
  if ((mask & IBV_QP_AV) != 0) connect(peer_mac);
  if (state() != from || state() == IBV_QPS_RESET) enter_state(from);
  engine_->settle();
}

void QueuePair::connect(const wire::MacAddress& peer_mac) {
  const Port& port = engine_->port();
  abi::AddressVector vector = port.vector_for(attributes_.ah_attr);
  vector.mac = peer_mac.bytes;
  if (vector.flow_label == 0) {
    vector.udp_source_port = wire::udp_port_for(wire::flow_label_for(number_, peer_number()));
  }
  congestion_.connect(vector);
  route_ = port.route_for(vector).value();
  own_address_ = port.gids[vector.source_gid_index];
  peer_address_ = {vector.gid};
  if (is_reliable()) requester_.join(engine_->window_for(peer_address_));
}

void QueuePair::enter_state(ibv_qp_state from) {
  switch (state()) {
    case IBV_QPS_RESET: return reset();
    case IBV_QPS_RTR: return responder_.start(wire::Psn(attributes_.rq_psn));
    case IBV_QPS_RTS:
      if (from == IBV_QPS_RTR) {
        first_send_psn_ = wire::Psn(attributes_.sq_psn);
        requester_.start(first_send_psn_);
      }
      if (from == IBV_QPS_SQE) {
        // What was posted before this moment is flushed, even if its doorbell is still on the way.
        flush_sends();
        requester_.start(requester_.horizon());
      }
      attributes_.sq_draining = attributes_.en_sqd_async_notify = 0;
      return engine_->schedule(*this);
    case IBV_QPS_SQD: attributes_.sq_draining = 1; return announce_if_drained();
    case IBV_QPS_ERR: return enter_error();
    default: return;
  }
}

void QueuePair::reset() {
  replies_.hand_to_engine();
  requester_.join(nullptr);
  congestion_.reset();
  waiter_.leave();
  engine_->withdraw(*this);
  attributes_ = {.qp_state = IBV_QPS_RESET, .path_mtu = engine_->port().active_mtu()};
  heard_from_peer_ = false;
  ++incarnation_;
  send_queue_.reset();
  send_queue_.await_doorbell();
  if (owns_receive_queue()) setup_.receives->reset();
  requester_.start({});
  responder_.start({});
  receiver_.forget();
}

ibv_qp_attr QueuePair::query() const {
  ibv_qp_attr result = attributes_;
  result.cur_qp_state = state();
  result.cap = setup_.cap;
  result.sq_psn = is_connected() ? requester_.horizon().value() : result.sq_psn & wire::kMask24;
  if (is_connected()) result.rq_psn = responder_.expected().value();
  return result;
}

void QueuePair::announce_if_drained() {
  if (attributes_.sq_draining == 0 || (is_connected() && !requester_.is_drained())) return;
  attributes_.sq_draining = 0;
  if (attributes_.en_sqd_async_notify != 0) engine_->stage_event(*this, IBV_EVENT_SQ_DRAINED);
}

void QueuePair::raise(ibv_event_type type) const {
  for (const Notifier& listener : listeners_) listener.raise(type);
}

ReceiveQueue* QueuePair::receive_queue(uint32_t srq_number) const {
  if (type() != IBV_QPT_XRC_RECV) return setup_.receives.get();
  ReceiveQueue* srq = engine_->xrc_srqs().find(srq_number);
  return srq != nullptr && srq->setup().xrcd->identity == setup_.xrcd->identity ? srq : nullptr;
}

KeyTable::Claimant QueuePair::claimant(uint32_t srq_number) const {
  if (type() != IBV_QPT_XRC_RECV) return {pd(), number_};
  const ReceiveQueue* srq = receive_queue(srq_number);
  return {srq != nullptr ? srq->setup().pd.get() : nullptr, number_};
}

MemoryHold* QueuePair::hold_on_srq(uint32_t srq_number) const {
  const ReceiveQueue* srq = type() == IBV_QPT_XRC_RECV ? receive_queue(srq_number) : nullptr;
  return srq != nullptr && srq->memory_hold().is_held() ? &srq->memory_hold() : nullptr;
}

bool QueuePair::wait_if_held(MemoryHold* through_srq) {
  if (waiter_.awaited() != nullptr) return true;
  MemoryHold* hold = memory_hold_->is_held() ? memory_hold_.get() : through_srq;
  if (hold == nullptr) return false;
  waiter_.join(*hold);
  // Other programs' QPs share the window, and its line.
  requester_.stop();
  return true;
}

void QueuePair::resume() {
  waiter_.leave();
  engine_->schedule(*this);
  engine_->wake_by(*this, engine_->now());
}

void QueuePair::handle_packet(const wire::RocePacket& packet, uint32_t flow_tag) {
  if (engine_->has_holds()) [[unlikely]] {
    const bool names_srq = packet.info->xrceth != 0;
    if (wait_if_held(names_srq ? hold_on_srq(packet.xrceth().srq_number.get()) : nullptr)) {
      return waiter_.awaited()->keep(*this, packet, flow_tag);
    }
  }
  activity_.received.add(packet.datagram.size());
  const wire::OpcodeInfo& info = *packet.info;
  if (info.service == wire::Service::kCnp) return handle_cnp(packet);
  const bool marked = packet.met_congestion();
  if (marked) count(Counter::kEcnMarked);
  const ibv_qp_type wrong_half = info.is_response() ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND;
  if (info.service != service_ || type() == wrong_half || type() == IBV_QPT_RAW_PACKET) {
    return count(Counter::kDropWrongService);
  }
  if (!(info.is_response() ? is_sending() : can_receive())) {
    return drop_stray(packet, Counter::kDropQpNotReady);
  }
  if (!wire::pkeys_match(wire::kDefaultPkey, packet.bth->pkey.get())) {
    return count(Counter::kDropBadPkey);
  }
  if (type() == IBV_QPT_UD) return receive_datagram(*this, packet, flow_tag);
  if (!is_from_peer(packet)) return drop_stray(packet, Counter::kDropWrongPeer);
  // ACKs are not paced, so a CNP for one would slow only the peer's own requests.
  if (marked && info.operation != wire::Operation::kAck) congestion_.handle_mark();
  if (info.is_response()) return requester_.handle_response(packet);
  if (!std::exchange(heard_from_peer_, true) && state() == IBV_QPS_RTR) {
    engine_->stage_event(*this, IBV_EVENT_COMM_EST);
  }
  responder_.handle_request(packet, flow_tag);
}

/// A reliable sender finds out for itself, and a QP that has stopped is meant to lose messages.
void QueuePair::drop_stray(const wire::RocePacket& packet, Counter counter) {
  count(counter);
  if (is_reliable() || state() == IBV_QPS_ERR || state() == IBV_QPS_RESET) return;
  note_drop(can_receive() ? Fault::kWrongPeer : Fault::kNotReady,
            {.operation = packet.info->operation, .source = packet.source()});
}

void QueuePair::handle_cnp(const wire::RocePacket& packet) {
  if (!is_connected() || !can_receive() || !is_from_peer(packet) ||
      !wire::pkeys_match(wire::kDefaultPkey, packet.bth->pkey.get())) {
    return count(Counter::kCnpIgnored);
  }
  congestion_.handle_cnp();
}

void QueuePair::transmit_acknowledgement(TxBatch& batch) {
  congestion_.transmit_cnp(batch);
  if (batch.room() == 0) return engine_->schedule_acknowledgement(*this);
  replies_.transmit_acknowledgement(batch);
}

void QueuePair::handle_timeout() {
  if (engine_->has_holds() && wait_if_held()) return;
  congestion_.handle_timeout();
  if (is_sending()) requester_.handle_timeout();
}

bool QueuePair::transmit(TxBatch& batch, uint32_t budget) {
  if (engine_->has_holds() && wait_if_held(replies_.hold_on_sources())) return false;
  budget = congestion_.allowance(budget);
  const uint32_t bytes_before = batch.bytes();
  // The two halves share the turn, so that neither a long READ nor a long WRITE holds up the other.
  requests_get_odd_packet_ = !requests_get_odd_packet_;
  const uint32_t reserved = (budget + (requests_get_odd_packet_ ? 1 : 0)) / 2;
  budget -= reserved;
  bool more = replies_.transmit(batch, budget);
  budget += reserved;

  const uint32_t before = batch.size();
  if (is_sending()) {
    more |= is_connected() ? requester_.transmit(batch, budget)
                           : transmit_datagrams(*this, batch, budget);
  } else {
    flush();
  }
  budget -= batch.size() - before;
  more |= replies_.transmit(batch, budget);
  congestion_.note_sent(batch.bytes() - bytes_before);

  if (!more) return !send_queue_.await_doorbell();
  send_queue_.waive_doorbell();
  return !congestion_.postpone();
}

bool QueuePair::resolve_payload(const SendRequest& request, uint32_t offset, uint32_t length,
                                Extents& extents) const {
  return request.inline_data != nullptr ||
         engine_->keys().resolve_local(*pd(), request.list, offset, length, 0, extents);
}

void QueuePair::gather_payload(const SendRequest& request, uint32_t entry, Range range,
                               const Extents& extents, uint8_t* payload, TxBatch& batch) {
  if (request.inline_data != nullptr) {
    std::memcpy(payload, request.inline_data + range.offset, range.length);
    return;
  }
  const Origin origin = engine_->origin(*this, Origin::Role::kRequestData, entry, batch.size() - 1);
  for (const Extent& extent : extents.all()) {
    engine_->read_payload(batch, extent, payload, origin, extents.all().size() == 1);
    payload += extent.length;
  }
}

StagedCompletion& QueuePair::stage_send(const abi::ControlSegment& control) {
  StagedCompletion& staged = engine_->stage(*this, *setup_.send_cq);
  abi::Completion& completion = staged.completion;
  completion.wr_id = control.wr_id;
  completion.cookie = setup_.send_cookie;
  completion.entry_index = send_queue_.head().entry;
  completion.opcode = kind_of(control.opcode).completion;
  completion.byte_length = control.length;
  return staged;
}

void QueuePair::complete_send(const abi::ControlSegment& control) {
  const bool signalled = setup_.signal_all || (control.flags & IBV_SEND_SIGNALED) != 0;
  if (signalled) setup_.send_cq->expect();
  // If its own copy or an earlier request's turns out to fail, it needs an error completion.
  if (signalled || !engine_->dma().is_settled()) stage_send(control).silent = !signalled;
  send_queue_.pop(control);
  announce_if_drained();
}

/// Ends the head of the send queue, if there is one, with the fault's status.
void QueuePair::abort_send(Fault fault) {
  if (!send_queue_.has(send_queue_.head().entry)) return;
  const abi::ControlSegment control = send_queue_.control_at(send_queue_.head());
  abi::Completion& completion = stage_send(control).completion;
  completion.status = info_of(fault).status;
  completion.vendor_error = static_cast<uint8_t>(fault);
  completion.has_explanation = std::exchange(send_has_news_, false) ? 1 : 0;
  if (fault == Fault::kNone) count(Counter::kRequesterFlush);
  send_queue_.pop(control);
}

void QueuePair::fail_send(Fault fault) {
  engine_->report(*this, fault, evidence_of_send(fault));
  abort_send(fault);
  stop_sending();
}

/// UC and UD go on receiving after a send fails, and can be moved back to RTS.
void QueuePair::stop_sending() {
  if (state() == IBV_QPS_ERR) return;
  if (is_reliable() || type() == IBV_QPT_RAW_PACKET) return enter_error();
  attributes_.qp_state = IBV_QPS_SQE;
  attributes_.sq_draining = 0;
  flush();
}

void QueuePair::fail_request(Fault fault, wire::Psn psn, const Evidence& evidence) {
  if (is_reliable()) replies_.owe_fatal_nak(info_of(fault).nak.value(), psn);
  expect_questions();
  receiver_.abort(fault);
  fail(fault, evidence);
}

void QueuePair::fail(Fault fault, const Evidence& evidence) {
  if (state() == IBV_QPS_ERR) return;
  engine_->report(*this, fault, evidence);
  if (const auto event = info_of(fault).event) engine_->stage_event(*this, *event);
  enter_error();
}

void QueuePair::handle_copy_failure(const FailedCopy& origin, bool blamed) {
  failed_copy_ = {.address = origin.address,
                  .actual = origin.length,
                  .program_has_ended = origin.program_has_ended,
                  .extent_kind = origin.kind};
  switch (origin.role) {
    case Origin::Role::kRequestData:
      if (is_reliable()) return requester_.condemn(origin.marker);
      [[fallthrough]];
    case Origin::Role::kResponseData:
      if (!blamed) return fail_send(Fault::kLocalMemory);
      engine_->report(*this, Fault::kLocalMemory, failed_copy_);
      return stop_sending();
    case Origin::Role::kReceiveData:
      if (blamed) receiver_.abort(Fault::kNone);
      return fail_request(Fault::kReceiveMemory, wire::Psn(origin.marker), failed_copy_);
    case Origin::Role::kTargetData:
      return fail_request(Fault::kTargetMemory, wire::Psn(origin.marker), failed_copy_);
  }
}

/// Replies that are already owed still go out, so that the peer learns what did succeed.
void QueuePair::enter_error() {
  requester_.stop();
  congestion_.reset();
  if (replies_.is_pending()) engine_->schedule(*this);
  attributes_.qp_state = IBV_QPS_ERR;
  attributes_.sq_draining = 0;
  receiver_.abort(Fault::kNone);
  if (owns_receive_queue()) {
    setup_.receives->watch_posts(true);
  } else if (setup_.receives) {
    engine_->stage_event(*this, IBV_EVENT_QP_LAST_WQE_REACHED);
  }
  flush();
}

void QueuePair::flush_sends() {
  for (uint32_t i = 0; i < abi::kMaxWorkRequests && send_queue_.has(send_queue_.head().entry);
       ++i) {
    abort_send(Fault::kNone);
  }
}

/// Completes what is posted to the queues that have stopped. No more than a queue's worth is
/// taken from each; later posts ring the doorbell.
void QueuePair::flush() {
  if (state() != IBV_QPS_ERR && state() != IBV_QPS_SQE) return;
  flush_sends();
  if (state() != IBV_QPS_ERR || !owns_receive_queue()) return;
  for (uint32_t i = 0;
       i < abi::kMaxWorkRequests && receiver_.begin(*setup_.receives) == Receiver::Outcome::kTaken;
       ++i) {
    receiver_.abort(Fault::kNone);
  }
}

}  // namespace urnic::transport
