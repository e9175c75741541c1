#include "mad/cm/connection.h"

#include <algorithm>
#include <cerrno>

#include "mad/cm/connection_manager.h"

namespace urnic::mad {
namespace {

// Linux's values. The timeout codes are about 4 s and 65 s.
constexpr uint8_t kResponseTimeout = 20;
constexpr uint8_t kServiceTimeout = 24;
constexpr uint8_t kMaxRetries = 15;
/// The peer's path lifetime sets part of the wait, so it is capped.
constexpr uint8_t kLongestLifetime = 22;
constexpr uint16_t kPermissiveLid = 0xffff;

template <size_t Size>
cm::Data<Size> fitted(wire::Bytes bytes) {
  cm::Data<Size> data{};
  std::ranges::copy(bytes.first(std::min(Size, bytes.size())), data.begin());
  return data;
}

template <size_t Size>
std::vector<uint8_t> whole(const cm::Data<Size>& data) {
  return {data.begin(), data.end()};
}

constexpr uint8_t packed(unsigned bits) { return static_cast<uint8_t>(bits); }

/// Retry counts have three bits, and some programs ask for larger values.
void limit_retries(Offer& offer) {
  constexpr uint8_t kMost = 7;
  offer.retry_count = std::min(offer.retry_count, kMost);
  offer.rnr_retry_count = std::min(offer.rnr_retry_count, kMost);
}

}  // namespace

Connection::Connection(ConnectionManager& manager, uint32_t id, const Peer& peer,
                       const PathRecord& path, Transport transport)
    : manager_(manager),
      id_(id),
      peer_(peer),
      path_(path),
      transport_(transport),
      response_timeout_(kResponseTimeout),
      max_retries_(kMaxRetries),
      timer_(manager.agent_.clock()) {}

uint8_t Connection::ack_timeout() const {
  // A path to the port itself has no lifetime, but its answers still take a while.
  constexpr uint8_t kShortest = 14;
  return std::clamp<uint8_t>(path_.packet_lifetime.value() + 1, kShortest, 31);
}

template <typename Body>
void Connection::send(const Body& body) {
  manager_.agent_.send(peer_, cm::message_of(transaction_id_, body));
}

template <typename Body>
void Connection::send_and_keep(State state, const Body& body) {
  state_ = state;
  retries_ = 0;
  mra_deadline_.reset();
  last_sent_ = cm::message_of(transaction_id_, body);
  if constexpr (std::is_same_v<Body, cm::Req> || std::is_same_v<Body, cm::Rep>)
    last_sent_.header().modifier.set(local_.ece.options);
  manager_.agent_.send(peer_, last_sent_);
  timer_.stop();
  if (state == State::kAnswered) return linger();
  if (state != State::kEstablished) await_answer();
}

void Connection::await_answer() {
  const Time transit = 2 * time_of(std::min(path_.packet_lifetime.value(), kLongestLifetime));
  timer_.start(time_of(response_timeout_) + transit, [this] {
    if (!mra_deadline_ || manager_.agent_.clock().now() >= *mra_deadline_) {
      mra_deadline_.reset();
      if (retries_++ >= max_retries_) return give_up();
    }
    manager_.agent_.send(peer_, last_sent_);
    await_answer();
  });
}

void Connection::give_up() {
  if (state_ == State::kDisconnectSent) {
    notify({CmEvent::kDisconnected, -ETIMEDOUT});
    return enter_time_wait();
  }
  notify({CmEvent::kUnreachable, -ETIMEDOUT});
  close();
}

/// Keeps the connection for two of the peer's retries, so that a repeated request gets its answer.
void Connection::linger() {
  manager_.forget_qp(*this);
  timer_.start(3 * time_of(response_timeout_), [this] { close(); });
}

void Connection::enter_time_wait() {
  state_ = State::kTimeWait;
  manager_.forget_qp(*this);
  timer_.start(time_of(std::min(ack_timeout(), kLongestLifetime)), [this] {
    notify({CmEvent::kTimeWaitExit});
    close();
  });
}

/// May destroy this object.
void Connection::close() {
  state_ = State::kClosed;
  timer_.stop();
  manager_.forget(*this);
}

void Connection::notify(const CmEvent& event) const {
  if (observer_) observer_(event);
}

cm::Req Connection::make_request() const {
  const auto transport = static_cast<unsigned>(transport_);
  return {.sender = Be32(id_),
          .vendor = Be32(local_.ece.vendor),
          .service_id = path_.service_id,
          .guid = Be64(manager_.setup_.guid),
          .qpn = Be24(value_of(local_.qpn)),
          .responder_resources = local_.responder_resources,
          .initiator_depth = local_.initiator_depth,
          .timeout_transport_flow =
              packed(kResponseTimeout << 3 | transport << 1 | (local_.flow_control ? 1 : 0)),
          .starting_psn = Be24(local_.starting_psn.value()),
          .timeout_and_retries = packed(kResponseTimeout << 3 | local_.retry_count),
          .pkey = path_.pkey,
          .mtu_and_rnr = packed(path_.mtu.value() << 4 | local_.rnr_retry_count),
          .retries_srq_extended = packed(kMaxRetries << 4 | (local_.srq ? 8 : 0) |
                                         (transport_ == Transport::kXrc ? cm::kExtendedXrc : 0)),
          .path = {.sender_lid = Be16(kPermissiveLid),
                   .receiver_lid = Be16(kPermissiveLid),
                   .sender_gid = path_.source,
                   .receiver_gid = path_.destination,
                   .label_and_rate = Be32(path_.flow_label() << 12 | path_.rate.value()),
                   .traffic_class = path_.traffic_class,
                   .hop_limit = path_.hop_limit(),
                   .level = packed(path_.service_level() << 4),
                   .ack_timeout = packed(ack_timeout() << 3)},
          .private_data = fitted<92>(local_.private_data)};
}

void Connection::send_request(Offer offer) {
  local_ = std::move(offer);
  limit_retries(local_);
  transaction_id_ = manager_.agent_.new_transaction_id() | id_;
  if (transport_ != Transport::kUd) return send_and_keep(State::kRequestSent, make_request());
  send_and_keep(State::kRequestSent, cm::SidrReq{.request_id = Be32(id_),
                                                 .pkey = path_.pkey,
                                                 .service_id = path_.service_id,
                                                 .private_data = fitted<216>(local_.private_data)});
}

void Connection::take_request(const cm::Req& request, const Header& header) {
  state_ = State::kRequestReceived;
  is_passive_ = true;
  transaction_id_ = header.transaction_id.get();
  remote_id_ = request.sender.get();
  remote_guid_ = request.guid.get();
  response_timeout_ = std::min<uint8_t>(request.timeout_and_retries >> 3, kLongestLifetime);
  max_retries_ = request.retries_srq_extended >> 4;
  remote_ = {.qpn = wire::Qpn{request.qpn.get()},
             .starting_psn = wire::Psn(request.starting_psn.get()),
             .responder_resources = request.responder_resources,
             .initiator_depth = request.initiator_depth,
             .retry_count = packed(request.timeout_and_retries & 7),
             .rnr_retry_count = packed(request.mtu_and_rnr & 7),
             .flow_control = (request.timeout_transport_flow & 1) != 0,
             .srq = (request.retries_srq_extended & 8) != 0,
             .private_data = whole(request.private_data),
             .ece = {request.vendor.get() & wire::kMask24, header.modifier.get()}};
}

void Connection::take_request(const cm::SidrReq& request, uint64_t transaction_id) {
  state_ = State::kRequestReceived;
  is_passive_ = true;
  transaction_id_ = transaction_id;
  remote_id_ = request.request_id.get();
  remote_.private_data = whole(request.private_data);
}

void Connection::handle_repeated_request() {
  if (state_ == State::kReplySent || state_ == State::kAnswered) {
    manager_.agent_.send(peer_, last_sent_);
  } else if (state_ == State::kRequestReceived && transport_ != Transport::kUd) {
    send(cm::Mra{ids(), cm::Subject::kRequest, kServiceTimeout << 3});
  } else if (state_ == State::kTimeWait) {
    send(cm::Rej{ids(), cm::Subject::kRequest, 0, Be16(cm::kStale)});
  }
}

cm::Rep Connection::make_reply() const {
  const Be24 qpn(value_of(local_.qpn));
  const bool is_xrc = transport_ == Transport::kXrc;
  return {
      .ids = ids(),
      .qpn = is_xrc ? Be24(0) : qpn,
      .vendor_high = packed(local_.ece.vendor >> 16),
      .eecn = is_xrc ? qpn : Be24(0),
      .vendor_middle = packed(local_.ece.vendor >> 8),
      .starting_psn = Be24(local_.starting_psn.value()),
      .vendor_low = packed(local_.ece.vendor),
      .responder_resources = local_.responder_resources,
      .initiator_depth = local_.initiator_depth,
      .delay_failover_flow = packed(manager_.setup_.ack_delay << 3 | (local_.flow_control ? 1 : 0)),
      .rnr_and_srq = packed(local_.rnr_retry_count << 5 | (local_.srq ? 0x10 : 0)),
      .guid = Be64(manager_.setup_.guid),
      .private_data = fitted<196>(local_.private_data)};
}

void Connection::answer_sidr(uint8_t status, wire::Bytes private_data) {
  send_and_keep(State::kAnswered, cm::SidrRep{.request_id = Be32(remote_id_),
                                              .status = status,
                                              .qpn = Be24(value_of(local_.qpn)),
                                              .service_id = path_.service_id,
                                              .qkey = Be32(local_.qkey),
                                              .private_data = fitted<136>(private_data)});
}

bool Connection::accept(Offer offer) {
  if (state_ != State::kRequestReceived) return false;
  local_ = std::move(offer);
  limit_retries(local_);
  if (transport_ == Transport::kUd) {
    answer_sidr(cm::kSidrOk, local_.private_data);
  } else {
    send_and_keep(State::kReplySent, make_reply());
  }
  return true;
}

void Connection::handle_reply(const cm::Rep& reply, const Header& header) {
  if (state_ != State::kRequestSent) {
    if (state_ == State::kEstablished || state_ == State::kAnswered)
      manager_.agent_.send(peer_, last_sent_);
    if (state_ == State::kReplyReceived)
      send(cm::Mra{ids(), cm::Subject::kReply, kServiceTimeout << 3});
    return;
  }
  timer_.stop();
  state_ = State::kReplyReceived;
  remote_id_ = reply.ids.sender.get();
  remote_guid_ = reply.guid.get();
  const uint32_t vendor = reply.vendor_high << 16 | reply.vendor_middle << 8 | reply.vendor_low;
  remote_ = {.qpn = wire::Qpn{(transport_ == Transport::kXrc ? reply.eecn : reply.qpn).get()},
             .starting_psn = wire::Psn(reply.starting_psn.get()),
             .responder_resources = reply.responder_resources,
             .initiator_depth = reply.initiator_depth,
             .retry_count = local_.retry_count,
             .rnr_retry_count = packed(reply.rnr_and_srq >> 5),
             .flow_control = (reply.delay_failover_flow & 1) != 0,
             .srq = (reply.rnr_and_srq & 0x10) != 0,
             .private_data = whole(reply.private_data),
             .ece = {vendor, header.modifier.get()}};
  if (manager_.claim_qp(*this)) return notify({CmEvent::kReply, 0, remote_.private_data});
  reject(cm::kStale);
  notify({CmEvent::kRejected, cm::kStale});
}

void Connection::handle_sidr_reply(const cm::SidrRep& reply) {
  if (state_ != State::kRequestSent) return;
  remote_ = {.qpn = wire::Qpn{reply.qpn.get()}, .qkey = reply.qkey.get()};
  notify({reply.status == cm::kSidrOk ? CmEvent::kEstablished : CmEvent::kUnreachable, reply.status,
          whole(reply.private_data)});
  close();
}

bool Connection::confirm() {
  if (state_ != State::kReplyReceived) return false;
  send_and_keep(State::kEstablished, cm::Rtu{ids()});
  return true;
}

bool Connection::establish() {
  if (state_ != State::kReplySent) return false;
  timer_.stop();
  state_ = State::kEstablished;
  notify({CmEvent::kEstablished});
  return true;
}

/// Retransmission goes on during the MRA's extra time, since the peer repeats a lost RTU or REJ
/// only when it is asked again.
void Connection::handle_mra(const cm::Mra& mra) {
  const auto subject = static_cast<cm::Subject>(static_cast<uint8_t>(mra.subject) & 0xc0);
  if ((state_ == State::kRequestSent && subject == cm::Subject::kRequest) ||
      (state_ == State::kReplySent && subject == cm::Subject::kReply)) {
    const Time service = time_of(std::min<uint8_t>(mra.timeout >> 3, kServiceTimeout));
    if (!mra_deadline_) mra_deadline_ = manager_.agent_.clock().now() + service;
  }
}

bool Connection::reject(uint16_t reason, wire::Bytes private_data) {
  if (state_ > State::kReplyReceived ||
      (transport_ == Transport::kUd && state_ != State::kRequestReceived)) {
    return false;
  }
  if (transport_ == Transport::kUd) {
    answer_sidr(reason == cm::kNoListener ? cm::kSidrNoListener : cm::kSidrRejected, private_data);
    return true;
  }
  cm::Rej reject{.ids = ids(),
                 .subject = state_ == State::kRequestReceived ? cm::Subject::kRequest
                            : state_ == State::kReplyReceived ? cm::Subject::kReply
                                                              : cm::Subject::kOther,
                 .reason = Be16(reason),
                 .private_data = fitted<148>(private_data)};
  if (reason == cm::kTimeout) {
    reject.info_length = sizeof(reject.info_guid) << 1;
    reject.info_guid.set(manager_.setup_.guid);
  }
  send_and_keep(State::kAnswered, reject);
  return true;
}

void Connection::handle_reject(const cm::Rej& reject) {
  if (state_ == State::kDisconnectSent) return handle_disconnect();
  // The end that sent the RTU cannot know that the other had already given up.
  if (state_ > State::kEstablished) return;
  notify({CmEvent::kRejected, reject.reason.get(), whole(reject.private_data)});
  if (state_ == State::kRequestSent) return close();
  enter_time_wait();
}

bool Connection::disconnect() {
  if (transport_ == Transport::kUd) return false;
  if (state_ != State::kEstablished && state_ != State::kReplySent)
    return state_ > State::kEstablished;
  transaction_id_ = manager_.agent_.new_transaction_id() | id_;
  send_and_keep(State::kDisconnectSent, cm::Dreq{ids(), Be24(value_of(remote_.qpn))});
  return true;
}

/// A DREQ has been answered, by this end or by the other.
void Connection::handle_disconnect() {
  if (state_ == State::kRequestSent) {
    // The REP was lost. Asking again would look like a new request once the peer had forgotten.
    notify({CmEvent::kRejected, cm::kByApplication});
    return close();
  }
  if (state_ < State::kReplySent || state_ > State::kDisconnectSent) return;
  notify({CmEvent::kDisconnected});
  enter_time_wait();
}

void Connection::release() {
  observer_ = {};
  released_ = true;
  // As in Linux, an XRC target says nothing, since its QP may live on in other processes.
  if (state_ == State::kEstablished && transport_ == Transport::kXrc && is_passive_) return close();
  if (state_ == State::kEstablished) disconnect();
  reject(state_ == State::kRequestSent ? cm::kTimeout : cm::kByApplication);
  if (state_ == State::kClosed || state_ == State::kRequestSent) close();
}

}  // namespace urnic::mad
