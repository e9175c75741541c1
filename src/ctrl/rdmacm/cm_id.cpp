// An id's steps up to its route: options, binding, listening and resolving.

#include "ctrl/rdmacm/cm_id.h"

#include <fmt/format.h>

#include "ctrl/rdmacm/low_ports.h"
#include "ctrl/rdmacm/sysctls.h"

namespace urnic::ctrl {
namespace {

/// A service id is a port space and then a port.
constexpr uint64_t kPortSpaceMask = ~uint64_t{0xffff};

uint8_t qp_type_of(uint16_t port_space, uint8_t requested) {
  switch (port_space) {
    case RDMA_PS_TCP: return IBV_QPT_RC;
    case RDMA_PS_UDP:
    case RDMA_PS_IPOIB: return IBV_QPT_UD;
    case RDMA_PS_IB: return requested;
    default: throw abi::Error(EINVAL, fmt::format("unknown port space {:#x}", port_space));
  }
}

/// The port space that an AF_IB address asks for. An id of RDMA_PS_IB can have any of three.
uint16_t port_space_for(const SocketAddress& address, uint16_t own) {
  const uint64_t mask = address.service_mask & kPortSpaceMask;
  for (const uint16_t space : {RDMA_PS_IB, RDMA_PS_TCP, RDMA_PS_UDP}) {
    const bool matches = (address.service_id & mask) == (uint64_t{space} << 16 & mask);
    if (matches && (own == RDMA_PS_IB || own == space)) return space;
  }
  throw abi::Error(EPROTONOSUPPORT, fmt::format("service id {:#x} is not in the id's port space",
                                                address.service_id));
}

/// The priority that Linux gives a socket with this type of service.
uint8_t priority_for(uint8_t type_of_service) {
  // By the bits for low delay and for throughput: neither, throughput, low delay, both.
  constexpr std::array<uint8_t, 4> kPriorities{0, 2, 6, 4};
  return kPriorities.at(type_of_service >> 3 & 3);
}

}  // namespace

CmId::CmId(CmHost& host, const ucred& owner, uint16_t port_space, uint8_t qp_type, Post post)
    : host_(host),
      owner_(owner),
      post_(std::move(post)),
      qp_type_(qp_type_of(port_space, qp_type)),
      binding_{port_space},
      starting_psn_(host.random()) {}

void CmId::require(bool condition, const char* what) const {
  if (condition) return;
  // In the order of their enumerations.
  constexpr std::array kIdStates{"new",
                                 "resolving an address",
                                 "resolved but has no route",
                                 "resolving a route",
                                 "routed",
                                 "connecting",
                                 "disconnected",
                                 "bound",
                                 "listening",
                                 "removed"};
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
  const std::string reason = fmt::format("an rdma_cm id cannot {} now: it is {}", what, state);
  // The peer can end a connection at any moment, so even a correct program can come too late.
  using ConnectionState = mad::Connection::State;
  if (connection_ && connection_->state() > ConnectionState::kEstablished &&
      connection_->state() != ConnectionState::kAnswered) {
    throw abi::MinorError(EINVAL, reason);
  }
  throw abi::Error(EINVAL, reason);
}

void CmId::require_ip_addresses(const char* what) const {
  if (binding_.address.family != AF_IB) return;
  throw abi::Error(
      ENODEV,
      fmt::format("an id with AF_IB addresses cannot {} on RoCE; use AF_INET or AF_INET6", what));
}

void CmId::set_option(uint32_t name, wire::Bytes value) {
  const bool is_flag = name == RDMA_OPTION_ID_REUSEADDR || name == RDMA_OPTION_ID_AFONLY;
  if (name > RDMA_OPTION_ID_ACK_TIMEOUT)
    throw abi::Error(ENOSYS, fmt::format("unknown rdma_cm option {}", name));
  if (value.size() != (is_flag ? sizeof(int) : 1)) {
    throw abi::Error(EINVAL, fmt::format("the value of rdma_cm option {} must be {}", name,
                                         is_flag ? "an int" : "one byte"));
  }
  const bool flag = std::ranges::any_of(value, [](uint8_t byte) { return byte != 0; });
  if (name == RDMA_OPTION_ID_TOS) {
    traffic_class_ = value[0];
  } else if (name == RDMA_OPTION_ID_ACK_TIMEOUT) {
    if (qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_XRC_SEND)
      throw abi::Error(EINVAL, "only an id for an RC or XRC_SEND QP takes an ACK timeout");
    ack_timeout_ = value[0];
  } else if (name == RDMA_OPTION_ID_REUSEADDR) {
    require(state_ == State::kIdle || (flag && state_ != State::kListening),
            "change address reuse");
    binding_.reuses_address = flag;
    host_.update(binding_);
  } else {
    require(state_ == State::kIdle || state_ == State::kBound, "change its families");
    family_only_ = binding_.is_family_only = flag;
    host_.update(binding_);
  }
}

void CmId::bind(const SocketAddress& address) {
  require(state_ == State::kIdle, "bind");
  Adapter* adapter = host_.device_for(address);
  if (adapter != nullptr && binding_.port_space == RDMA_PS_IPOIB)
    throw abi::Error(EINVAL, "RDMA_PS_IPOIB is for InfiniBand; on RoCE, use RDMA_PS_UDP");
  const uint16_t port_space =
      address.family == AF_IB ? port_space_for(address, binding_.port_space) : binding_.port_space;
  check_may_bind(owner_, address.port);

  const CmHost::Binding unbound = binding_;
  binding_.port_space = port_space;
  binding_.address = address;
  binding_.is_specific = adapter != nullptr;
  binding_.is_family_only = family_only_.value_or(
      address.family == AF_INET || (address.family == AF_INET6 && sysctl::binds_ipv6_only()));
  try {
    port_ = host_.claim(binding_);
  } catch (const abi::Error&) {
    binding_ = unbound;
    throw;
  }
  binding_.address.service_id = uint64_t{port_space} << 16 | binding_.address.port;
  binding_.address.service_mask = UINT64_MAX;
  binding_.may_listen = true;
  host_.update(binding_);
  route_ = {adapter, address.ip, SocketAddress::wildcard(address.family).ip};
  state_ = State::kBound;
}

void CmId::listen(OnRequest on_request) {
  if (state_ == State::kIdle) bind(SocketAddress::wildcard(AF_INET));
  require(state_ == State::kBound, "listen");
  host_.check_exclusive(binding_);
  binding_.on_request = std::move(on_request);
  host_.update(binding_);
  state_ = State::kListening;
  host_.admit_early_requests();
}

void CmId::find_neighbour(const CmHost::Route& route, mad::Time timeout, State before,
                          CmEventType failure, std::function<void()> succeed) {
  // However short a timeout the program asks for, a neighbour gets the time to answer once.
  timeout = std::clamp<mad::Time>(timeout, dataplane::NeighbourTable::kRequestInterval,
                                  dataplane::NeighbourTable::kResolveTimeout);
  resolution_ = route.adapter->qp1().resolve(
      route.source, route.destination, timeout,
      [this, before, failure, succeed = std::move(succeed)](std::optional<wire::MacAddress> mac) {
        if (mac) return succeed();
        state_ = before;
        post_(plain_event(failure, -ETIMEDOUT));
      });
}

void CmId::resolve_address(const SocketAddress& source, const SocketAddress& destination,
                           mad::Time timeout) {
  require(state_ == State::kIdle || state_ == State::kBound, "resolve an address");
  if (state_ == State::kIdle) {
    SocketAddress wildcard = SocketAddress::wildcard(destination.family);
    wildcard.scope = destination.scope;
    wildcard.pkey = destination.pkey;
    bind(source.family != AF_UNSPEC ? source : wildcard);
  }
  binding_.may_listen = false;
  host_.update(binding_);
  if (binding_.address.family != destination.family) {
    throw abi::Error(EINVAL, "the source and the destination are of different address families");
  }
  const CmHost::Route route = host_.route(route_, destination);
  destination_ = destination;
  if (binding_.port_space == RDMA_PS_IPOIB)
    return post_(plain_event(CmEventType::kAddressError, -EINVAL));
  if (destination.family == AF_IB) return take_route(route);
  state_ = State::kResolvingAddress;
  find_neighbour(route, timeout, State::kBound, CmEventType::kAddressError,
                 [this, route] { take_route(route); });
}

/// Only an address that has resolved gives the id its device, so that it can try another.
void CmId::take_route(const CmHost::Route& route) {
  if (destination_.is_wildcard()) destination_.ip = route.destination;
  // Loopback talks to loopback.
  const bool is_loopback = destination_.ip != route.destination && route_.adapter == nullptr;
  binding_.address.ip = is_loopback ? destination_.ip : route.source;
  binding_.is_specific = !is_loopback;
  host_.update(binding_);
  route_ = route;
  state_ = State::kAddressResolved;
  post_(plain_event(CmEventType::kAddressResolved));
}

mad::PathRecord CmId::make_path() const {
  mad::PathRecord path = route_.adapter->qp1().path(route_.source, route_.destination);
  path.service_id.set(uint64_t{binding_.port_space} << 16 | destination_.port);
  path.traffic_class = traffic_class_.value_or(path.traffic_class);
  // Linux passes the priority through a VLAN's egress map. Here that map changes nothing, unless
  // the configuration has chosen one priority for everything.
  const transport::Port& port = route_.adapter->device().port();
  if (traffic_class_ && port.vlan && port.default_priority == 0 && path.service_level() == 0)
    path.class_and_level.set(priority_for(*traffic_class_));
  constexpr uint8_t kLongestTimeout = 31;
  if (ack_timeout_.value_or(0) != 0)
    path.packet_lifetime = mad::Selected::exactly(std::min(*ack_timeout_, kLongestTimeout) - 1);

  uint32_t label = binding_.address.flow_info & wire::Ipv6Header::kFlowLabelMask;
  if (label == 0) label = path.flow_label();
  if (label == 0)
    label = (binding_.address.port * 31U + destination_.port) & wire::Ipv6Header::kFlowLabelMask;
  path.label_and_hops.set(label << 8 | path.hop_limit());
  return path;
}

void CmId::resolve_route(mad::Time timeout) {
  if (timeout == mad::Time{}) throw abi::Error(EINVAL, "a route's timeout must not be zero");
  require(state_ == State::kAddressResolved, "resolve a route");
  require_ip_addresses("resolve a route");
  state_ = State::kResolvingRoute;
  find_neighbour(route_, timeout, State::kAddressResolved, CmEventType::kRouteError, [this] {
    path_ = make_path();
    state_ = State::kRouteResolved;
    post_(plain_event(CmEventType::kRouteResolved));
  });
}

void CmId::set_path(const mad::PathRecord& path) {
  require(state_ == State::kAddressResolved, "take a path");
  require_ip_addresses("take a path");
  path_ = path;
  state_ = State::kRouteResolved;
  post_(plain_event(CmEventType::kRouteResolved));
}

void CmId::resolve_service() const {
  require(state_ == State::kBound && device() != nullptr,
          "resolve a service, which takes an id that is bound to a device,");
  throw abi::Error(EOPNOTSUPP, "service records are InfiniBand's; on RoCE, resolve a host's name");
}

void CmId::remove_device() {
  state_ = State::kRemoved;
  resolution_.reset();
  connection_.reset();
  port_.reset();
  route_ = {};
  post_(plain_event(CmEventType::kDeviceRemoval));
}

}  // namespace urnic::ctrl
