// An id's connection, from the request to the disconnect, and its multicast groups.

#include <fmt/format.h>

#include "ctrl/rdmacm/cm_id.h"

namespace urnic::ctrl {
namespace {

void check_private_data(size_t length, size_t limit) {
  abi::check_range("private_data_len", static_cast<int64_t>(length), 0,
                   static_cast<int64_t>(limit));
}

uint8_t passive_qp_type(mad::Transport transport) {
  switch (transport) {
    case mad::Transport::kUc: return IBV_QPT_UC;
    case mad::Transport::kUd: return IBV_QPT_UD;
    case mad::Transport::kXrc: return IBV_QPT_XRC_RECV;
    default: return IBV_QPT_RC;
  }
}

}  // namespace

mad::Transport CmId::transport() const {
  switch (qp_type_) {
    case IBV_QPT_UC: return mad::Transport::kUc;
    case IBV_QPT_UD: return mad::Transport::kUd;
    case IBV_QPT_XRC_SEND:
    case IBV_QPT_XRC_RECV: return mad::Transport::kXrc;
    default: return mad::Transport::kRc;
  }
}

bool CmId::takes(mad::Transport transport) const {
  return qp_type_ == 0 || qp_type_ == passive_qp_type(transport);
}

mad::Connection& CmId::connection(const char* what) const {
  require(connection_ != nullptr, what);
  return *connection_;
}

mad::Offer CmId::offer_from(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece,
                            std::vector<uint8_t> header, size_t limit) const {
  check_private_data(parameters.private_data_len, limit);
  header.insert(header.end(), parameters.private_data,
                parameters.private_data + parameters.private_data_len);
  return {.qpn = wire::Qpn{parameters.qp_num & wire::kMask24},
          .starting_psn = starting_psn_,
          .qkey = mad::McMemberRecord::kDefaultQkey,
          .responder_resources = parameters.responder_resources,
          .initiator_depth = parameters.initiator_depth,
          .retry_count = parameters.retry_count,
          .rnr_retry_count = parameters.rnr_retry_count,
          .flow_control = parameters.flow_control != 0,
          .srq = parameters.srq != 0,
          .private_data = std::move(header),
          .ece = {ece.vendor_id & wire::kMask24, ece.attr_mod}};
}

void CmId::connect(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece) {
  require(state_ == State::kRouteResolved, "connect");
  if (route_.destination.is_multicast())
    throw abi::Error(EINVAL, "an id can join a multicast group, but cannot connect to one");
  if (qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_UC && qp_type_ != IBV_QPT_XRC_SEND &&
      !is_datagram()) {
    throw abi::Error(
        EINVAL,
        fmt::format("an id for QP type {} cannot connect; those for RC, UC, UD and XRC_SEND can",
                    qp_type_));
  }
  const size_t room =
      is_datagram() ? sizeof(mad::cm::SidrReq::private_data) : sizeof(mad::cm::Req::private_data);
  mad::Offer offer = offer_from(parameters, ece, make_ip_header({binding_.address, destination_}),
                                room - kIpHeaderBytes);
  // The path may be the program's own, which need not name the service.
  mad::PathRecord path = path_.value();
  path.service_id.set(uint64_t{binding_.port_space} << 16 | destination_.port);
  connection_ = route_.adapter->qp1().connections().connect(
      {route_.source, route_.destination}, path, transport(), std::move(offer),
      [this](const mad::CmEvent& event) { report(event); });
  state_ = State::kConnecting;
}

rdma_ucm_event_resp CmId::adopt(Adapter& adapter, const CmHost::Connection& connection,
                                const Endpoints& endpoints) {
  qp_type_ = passive_qp_type(connection->transport());
  state_ = State::kConnecting;
  binding_.address = endpoints.destination;
  destination_ = endpoints.source;
  route_ = {&adapter, connection->peer().local, connection->peer().remote};
  if (!is_datagram()) path_ = connection->path();
  connection_ = connection;
  connection_->observe([this](const mad::CmEvent& event) { report(event); });
  return event_with(CmEventType::kConnectRequest,
                    wire::Bytes(connection->remote().private_data).subspan(kIpHeaderBytes));
}

void CmId::report(const mad::CmEvent& event) {
  // In the order of CmEvent::Kind.
  constexpr CmEventType kTypes[] = {CmEventType::kConnectResponse, CmEventType::kEstablished,
                                    CmEventType::kRejected,        CmEventType::kUnreachable,
                                    CmEventType::kDisconnected,    CmEventType::kTimeWaitExit};
  if (event.kind == mad::CmEvent::kDisconnected) state_ = State::kDisconnected;
  // A rejected connection may pass through the time-wait state too, but Linux does not say so.
  if (event.kind == mad::CmEvent::kTimeWaitExit && state_ != State::kDisconnected) return;
  rdma_ucm_event_resp result = event_with(kTypes[event.kind], event.private_data);
  result.status = event.status;
  post_(result);
}

void CmId::accept(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece) {
  mad::Connection& own = connection("accept");
  const size_t room =
      is_datagram() ? sizeof(mad::cm::SidrRep::private_data) : sizeof(mad::cm::Rep::private_data);
  try {
    if (parameters.valid != 0) {
      require(own.accept(offer_from(parameters, ece, {}, room)), "accept");
    } else if (is_datagram()) {
      require(own.accept(offer_from({}, ece, {}, room)), "accept");
    } else {
      require(own.confirm(), "confirm a reply");
    }
  } catch (const abi::Error&) {
    own.reject(mad::cm::kByApplication);
    throw;
  }
}

void CmId::reject(uint16_t reason, wire::Bytes private_data) {
  check_private_data(private_data.size(), is_datagram() ? sizeof(mad::cm::SidrRep::private_data)
                                                        : sizeof(mad::cm::Rej::private_data));
  require(connection("reject").reject(reason, private_data), "reject");
}

// As in Linux, it is no error if the connection is not up, or if the id listens on one device.
void CmId::disconnect() {
  if (state_ == State::kListening && device() != nullptr) return;
  connection("disconnect").disconnect();
}

void CmId::notify(uint32_t event) {
  mad::Connection& own = connection("be notified");
  const bool is_established = own.state() == mad::Connection::State::kEstablished;
  // A connection has one path, so a migration changes nothing.
  if (event == IBV_EVENT_PATH_MIG) return require(is_established, "be told of a migration");
  if (event != IBV_EVENT_COMM_EST)
    throw abi::Error(EINVAL, "rdma_notify takes IBV_EVENT_COMM_EST or IBV_EVENT_PATH_MIG");
  if (is_established) throw abi::Error(EISCONN, "it is already established");
  require(own.establish(), "be notified");
}

mad::Hold CmId::join(const SocketAddress& group, bool send_only, const Post& post) {
  require(device() != nullptr && is_datagram() &&
              (state_ == State::kBound || state_ == State::kAddressResolved),
          "join a group, which takes a datagram id on a device,");
  if (group.is_wildcard()) throw abi::Error(EINVAL, "the group's address is zero");
  require_ip_addresses("join a group");
  if (group.family == AF_IB)
    throw abi::Error(EOPNOTSUPP, "on RoCE, a group has an IP address, not an AF_IB one");
  dataplane::Qp1& management = route_.adapter->qp1();
  const auto source = route_.source.is_ipv4() == group.ip.is_ipv4()
                          ? route_.source
                          : management.source_for(group.ip);
  if (!source) throw abi::Error(EADDRNOTAVAIL, "the device has no address of the group's family");
  const auto joined = [this, post, source](const mad::McMemberRecord& record) {
    rdma_ucm_event_resp event = plain_event(CmEventType::kMulticastJoin);
    const mad::BroadcastGroup settings{
        record.service_level(), record.flow_label(),
        record.hop_limit(),     traffic_class_.value_or(record.traffic_class),
        record.mtu.value(),     record.rate.value()};
    event.param.ud = {value_of(wire::kMulticastQpn), record.qkey.get(),
                      address_of(mad::PathRecord::between(*source, record.group, settings))};
    post(event);
  };
  const auto failed = [post](std::optional<uint16_t> status) {
    post(plain_event(CmEventType::kMulticastError, status ? -EINVAL : -ETIMEDOUT));
  };
  return management.join({group.ip, send_only, {}, joined, failed});
}

}  // namespace urnic::ctrl
