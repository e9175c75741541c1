// The steps of an id's life.

#include "ctrl/rdmacm/cm_id.h"

#include <fmt/core.h>

namespace urnic::ctrl {
namespace {

using mad::Transport;

Transport transport_of(uint16_t port_space, uint8_t qp_type) {
  if (port_space == RDMA_PS_TCP) return Transport::kRc;
  if (port_space == RDMA_PS_UDP || port_space == RDMA_PS_IPOIB) return Transport::kUd;
  if (port_space != RDMA_PS_IB)
    throw abi::Error(EINVAL, fmt::format("unknown port space {:#x}", port_space));
  switch (qp_type) {
    case IBV_QPT_UC: return Transport::kUc;
    case IBV_QPT_UD: return Transport::kUd;
    case IBV_QPT_XRC_SEND:
    case IBV_QPT_XRC_RECV: return Transport::kXrc;
    default: return Transport::kRc;
  }
}

rdma_ucm_event_resp plain_event(CmEventType type, int status = 0) {
  return {.event = static_cast<uint32_t>(type), .status = static_cast<uint32_t>(status)};
}

void check_private_data(size_t length, size_t limit) {
  abi::check_range("private_data_len", static_cast<int64_t>(length), 0,
                   static_cast<int64_t>(limit));
}

}  // namespace

CmId::CmId(CmHost& host, pid_t owner, uint16_t port_space, uint8_t qp_type, Post post)
    : host_(host),
      owner_(owner),
      post_(std::move(post)),
      transport_(transport_of(port_space, qp_type)),
      binding_{port_space},
      starting_psn_(host.random()) {}

void CmId::require(bool condition, const char* what) const {
  if (condition) return;
  // In the order of their enumerations.
  constexpr std::array kIdStates{
      "new", "bound", "listening", "resolving", "resolved but has no route", "routed", "closed"};
  constexpr std::array kConnectionStates{"waiting for the peer to accept",
                                         "holding a request that it has not answered",
                                         "waiting for the peer to confirm",
                                         "holding a reply that it has not confirmed",
                                         "connected",
                                         "disconnecting",
                                         "disconnected, or the peer has given up",
                                         "done, having given its last answer",
                                         "closed: rejected, given up or disconnected"};
  const char* state = connection_ ? kConnectionStates.at(static_cast<size_t>(connection_->state()))
                                  : kIdStates.at(static_cast<size_t>(state_));
  throw abi::Error(EINVAL, fmt::format("an rdma_cm id cannot {} now: it is {}", what, state));
}

mad::Connection& CmId::connection(const char* what) const {
  require(connection_ != nullptr, what);
  return *connection_;
}

void CmId::set_option(uint32_t name, wire::Bytes value) {
  const bool is_flag = name == RDMA_OPTION_ID_REUSEADDR || name == RDMA_OPTION_ID_AFONLY;
  if (name > RDMA_OPTION_ID_ACK_TIMEOUT)
    throw abi::Error(ENOSYS, fmt::format("unknown rdma_cm option {}", name));
  if (value.size() != (is_flag ? sizeof(int) : 1))
    throw abi::Error(EINVAL, "the option's value has the wrong size");
  const bool flag = std::ranges::any_of(value, [](uint8_t byte) { return byte != 0; });
  if (name == RDMA_OPTION_ID_TOS) {
    traffic_class_ = value[0];
  } else if (name == RDMA_OPTION_ID_ACK_TIMEOUT) {
    require(transport_ == Transport::kRc || transport_ == Transport::kXrc, "take an ACK timeout");
    abi::check_range("the ACK timeout", value[0], 0, 31);
    ack_timeout_ = value[0];
  } else if (name == RDMA_OPTION_ID_REUSEADDR) {
    require(state_ == State::kIdle || (flag && state_ != State::kListening),
            "change address reuse");
    binding_.reuses_address = flag;
  } else {
    require(state_ <= State::kBound, "change its families");
    family_only_ = binding_.is_family_only = flag;
  }
}

void CmId::bind(const SocketAddress& address) {
  require(state_ == State::kIdle && address.family != AF_UNSPEC, "bind");
  Adapter* adapter = host_.owner_of(address.ip);
  if (adapter == nullptr && !address.is_wildcard() && !address.is_loopback()) {
    throw abi::Error(EADDRNOTAVAIL, "no device has the address " + address.ip.to_string() +
                                        "; `urnic device` lists them");
  }
  binding_.address = address;
  binding_.is_family_only = family_only_.value_or(address.family == AF_INET);
  port_ = host_.claim(binding_);
  binding_.may_listen = true;
  route_ = {adapter, address.ip};
  state_ = State::kBound;
}

void CmId::listen(OnRequest on_request) {
  if (state_ == State::kIdle) bind(SocketAddress::wildcard(AF_INET));
  require(state_ == State::kBound, "listen");
  host_.check_exclusive(binding_);
  binding_.on_request = std::move(on_request);
  state_ = State::kListening;
  host_.admit_early_requests();
}

void CmId::resolve(mad::Time timeout, State before, CmEventType failure,
                   std::function<void()> succeed) {
  state_ = State::kResolving;
  // However short a timeout the program asks for, a neighbour gets the time to answer once.
  timeout = std::clamp<mad::Time>(timeout, dataplane::NeighbourTable::kRequestInterval,
                                  dataplane::NeighbourTable::kResolveTimeout);
  resolution_ = route_.adapter->management().resolve(
      route_.source, route_.destination, timeout,
      [this, before, failure, succeed = std::move(succeed)](std::optional<wire::MacAddress> mac) {
        if (mac) return succeed();
        state_ = before;
        post_(plain_event(failure, -ETIMEDOUT));
      });
}

void CmId::resolve_address(const SocketAddress& source, const SocketAddress& destination,
                           mad::Time timeout) {
  require(state_ <= State::kBound && destination.family != AF_UNSPEC, "resolve an address");
  if (state_ == State::kIdle)
    bind(source.family != AF_UNSPEC ? source : SocketAddress::wildcard(destination.family));
  binding_.may_listen = false;
  if (binding_.address.family != destination.family) {
    throw abi::Error(EINVAL, "the source and the destination are of different address families");
  }
  const std::optional<CmHost::Route> route = host_.route(binding_.address, destination);
  if (!route) return post_(plain_event(CmEventType::kAddressError, -ENETUNREACH));
  route_ = *route;
  destination_ = destination;
  if (destination_.is_wildcard()) destination_.ip = route_.destination;
  if (destination_.ip != route_.destination &&
      route_.adapter != host_.owner_of(binding_.address.ip)) {
    binding_.address.ip = destination_.ip;  // Loopback talks to loopback.
  } else {
    binding_.address.ip = route_.source;
  }
  resolve(timeout, State::kBound, CmEventType::kAddressError, [this] {
    state_ = State::kResolved;
    post_(plain_event(CmEventType::kAddressResolved));
  });
}

void CmId::resolve_route(mad::Time timeout) {
  require(state_ == State::kResolved, "resolve a route");
  resolve(timeout, State::kResolved, CmEventType::kRouteError, [this] {
    mad::PathRecord& path =
        path_.emplace(route_.adapter->management().path(route_.source, route_.destination));
    path.service_id.set(uint64_t{binding_.port_space} << 16 | destination_.port);
    path.traffic_class = traffic_class_.value_or(path.traffic_class);
    if (ack_timeout_)
      path.packet_lifetime = mad::Selected::exactly(std::max<uint8_t>(*ack_timeout_, 1) - 1);
    if (path.flow_label() == 0) {
      const uint32_t label =
          (binding_.address.port * 31U + destination_.port) & wire::Ipv6Header::kFlowLabelMask;
      path.label_and_hops.set(label << 8 | path.hop_limit());
    }
    state_ = State::kRouted;
    post_(plain_event(CmEventType::kRouteResolved));
  });
}

mad::Offer CmId::offer_from(const rdma_ucm_conn_param& parameters, std::vector<uint8_t> header,
                            size_t limit) const {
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
          .private_data = std::move(header)};
}

void CmId::connect(const rdma_ucm_conn_param& parameters) {
  require(state_ == State::kRouted && parameters.valid != 0 && !route_.destination.is_multicast(),
          "connect");
  const size_t room = transport_ == Transport::kUd ? sizeof(mad::cm::SidrReq::private_data)
                                                   : sizeof(mad::cm::Req::private_data);
  connection_ = route_.adapter->management().connections().connect(
      {route_.source, route_.destination}, path_.value(), transport_,
      offer_from(parameters, make_ip_header({binding_.address, destination_}),
                 room - kIpHeaderBytes),
      [this](const mad::CmEvent& event) { report(event); });
  state_ = State::kConnecting;
}

rdma_ucm_event_resp CmId::adopt(const CmId& listener, Adapter& adapter,
                                const CmHost::Connection& connection, const Endpoints& endpoints) {
  transport_ = connection->transport();
  state_ = State::kConnecting;
  binding_.address = endpoints.destination;
  destination_ = endpoints.source;
  route_ = {&adapter, connection->peer().local, connection->peer().remote};
  path_ = connection->path();
  path_->traffic_class = listener.traffic_class_.value_or(path_->traffic_class);
  connection_ = connection;
  connection_->observe([this](const mad::CmEvent& event) { report(event); });
  return event_with(CmEventType::kConnectRequest,
                    wire::Bytes(connection->remote().private_data).subspan(kIpHeaderBytes));
}

void CmId::accept(const rdma_ucm_conn_param& parameters) {
  mad::Connection& own = connection("accept");
  if (own.confirm()) return;
  const size_t room = transport_ == Transport::kUd ? sizeof(mad::cm::SidrRep::private_data)
                                                   : sizeof(mad::cm::Rep::private_data);
  require(parameters.valid != 0 && own.accept(offer_from(parameters, {}, room)), "accept");
}

void CmId::reject(uint16_t reason, wire::Bytes private_data) {
  check_private_data(private_data.size(), transport_ == Transport::kUd
                                              ? sizeof(mad::cm::SidrRep::private_data)
                                              : sizeof(mad::cm::Rej::private_data));
  require(connection("reject").reject(reason, private_data), "reject");
}

// As in Linux, it is no error if the connection is not up.
void CmId::disconnect() { connection("disconnect").disconnect(); }

void CmId::notify_established() {
  mad::Connection& own = connection("be notified");
  if (own.state() == mad::Connection::State::kEstablished)
    throw abi::Error(EISCONN, "it is already established");
  require(own.establish(), "be notified");
}

mad::Hold CmId::join(const SocketAddress& group, bool send_only, const Post& post) {
  require(route_.adapter != nullptr && transport_ == Transport::kUd &&
              (state_ == State::kBound || state_ == State::kResolved),
          "join a group, which takes a datagram id on a device,");
  dataplane::Management& management = route_.adapter->management();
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
