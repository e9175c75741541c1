#include "ctrl/rdmacm/cm_host.h"

#include <fmt/format.h>

#include "abi/device_numbers.h"
#include "ctrl/rdmacm/cm_id.h"
#include "ctrl/rdmacm/sysctls.h"

namespace urnic::ctrl {
namespace {

/// Less than the time after which the peer asks again.
constexpr std::chrono::seconds kEarlyRequestPatience{2};
constexpr size_t kMaxEarlyRequests = 1024;

abi::Error in_use(const CmHost::Binding& binding, const CmHost::Binding& rival) {
  return {binding.is_specific && rival.is_specific ? EADDRINUSE : EADDRNOTAVAIL,
          fmt::format("{} is in use by another rdma_cm id, which is bound to {}",
                      binding.address.to_string(), rival.address.ip.to_string())};
}

unsigned interface_of(const Adapter& adapter) { return adapter.device().link().interface_index; }

}  // namespace

CmHost::CmHost(const Adapters& adapters) : adapters_(adapters) {
  for (const auto& adapter : adapters_) {
    adapter->set_cm_host(this);
    adapter->failures().observe_fatal([this, &device = *adapter] { remove_device(device); });
    adapter->qp1().connections().listen([this, &device = *adapter](const Connection& connection) {
      return admit(device, connection);
    });
  }
}

CmHost::~CmHost() {
  for (const auto& adapter : adapters_) {
    adapter->set_cm_host(nullptr);
    adapter->failures().observe_fatal({});
    adapter->qp1().connections().listen({});
  }
}

uint32_t CmHost::index_of(const Adapter& adapter) const {
  const auto found = std::ranges::find_if(
      adapters_, [&](const auto& candidate) { return candidate.get() == &adapter; });
  return abi::device_index(found - adapters_.begin());
}

/// A scope names a kernel interface. A device that is on none cannot be named, so it takes every
/// scope that is not another device's.
bool CmHost::is_in_scope(const Adapter& adapter, const SocketAddress& address) const {
  if (!address.is_link_local() || address.scope == 0) return true;
  if (interface_of(adapter) != 0) return interface_of(adapter) == address.scope;
  return std::ranges::none_of(
      adapters_, [&](const auto& other) { return interface_of(*other) == address.scope; });
}

Adapter* CmHost::device_for(const SocketAddress& address) const {
  if (address.family == AF_IB) {
    if (address.is_any()) return nullptr;
    throw abi::Error(
        ENODEV,
        "a GID in an AF_IB address names an InfiniBand port; on RoCE, bind to an IP address");
  }
  const std::string text = address.ip.to_string();
  const Adapter* out_of_scope = nullptr;
  for (const auto& adapter : adapters_) {
    if (!adapter->device().port().has_address(address.ip)) continue;
    if (address.is_link_local() && address.scope == 0 && interface_of(*adapter) != 0) {
      throw abi::Error(EINVAL,
                       fmt::format("the link-local address {0} needs a scope, as in {0}%{1}", text,
                                   interface_of(*adapter)));
    }
    if (is_in_scope(*adapter, address)) return adapter.get();
    out_of_scope = adapter.get();
  }
  if (out_of_scope != nullptr) {
    throw abi::Error(
        ENODEV,
        fmt::format("{} is an address of {}, which is not on interface {}, the address's scope",
                    text, out_of_scope->name(), address.scope));
  }
  if (address.is_any()) return nullptr;
  throw abi::Error(EADDRNOTAVAIL,
                   "no device has the address " + text + "; `urnic device` lists them");
}

CmHost::Route CmHost::route(const Route& bound, const SocketAddress& destination) const {
  if (destination.family == AF_IB) return route_to_gid(destination);
  const wire::IpAddress& target = destination.ip;
  Adapter* best = bound.adapter;
  std::optional<unsigned> best_closeness;
  for (const auto& adapter : adapters_) {
    if (bound.adapter != nullptr ? bound.adapter != adapter.get()
                                 : !is_in_scope(*adapter, destination)) {
      continue;
    }
    const std::optional<unsigned> closeness = adapter->qp1().closeness(target);
    if (closeness > best_closeness || (best == nullptr && adapter->qp1().source_for(target))) {
      best = adapter.get();
      best_closeness = closeness;
    }
  }
  std::optional<wire::IpAddress> own;
  if (best != nullptr)
    own = bound.adapter != nullptr ? bound.source : best->qp1().source_for(target);
  if (!own || own->is_ipv4() != target.is_ipv4()) {
    const bool has_scope = destination.is_link_local() && destination.scope != 0;
    throw abi::Error(
        ENETUNREACH,
        fmt::format("no device{} has an address from which to reach {}; `urnic device` lists them",
                    has_scope ? fmt::format(" on interface {}", destination.scope) : "",
                    target.to_string()));
  }
  const bool is_local = destination.is_wildcard() || (destination.is_loopback() && !best_closeness);
  return {best, *own, is_local ? *own : target};
}

/// As in Linux, the first GID that has the destination's subnet prefix is the source.
CmHost::Route CmHost::route_to_gid(const SocketAddress& destination) const {
  constexpr unsigned kSubnetPrefixBits = 64;
  const bool has_pkey = wire::pkeys_match(wire::kDefaultPkey, destination.pkey);
  for (const auto& adapter : adapters_) {
    for (const wire::IpAddress& gid : adapter->device().port().addresses()) {
      if (destination.is_any()) return {adapter.get(), gid, gid};
      if (has_pkey && gid.common_bits(destination.ip) >= kSubnetPrefixBits)
        return {adapter.get(), gid, destination.ip};
    }
  }
  throw abi::Error(ENODEV, fmt::format("no device has P_Key {:#x} and a GID in the subnet of {}",
                                       destination.pkey, destination.ip.to_string()));
}

void CmHost::choose_port(Binding& binding) {
  const auto [first, last] = sysctl::local_port_range();
  const unsigned start = first + random() % (last - first + 1);
  std::optional<uint16_t> port = ports_.free_port(binding, start, last);
  if (!port) port = ports_.free_port(binding, first, start);
  if (!port) {
    throw abi::Error(EADDRNOTAVAIL,
                     fmt::format("every ephemeral rdma_cm port is in use; the sysctl "
                                 "net.ipv4.ip_local_port_range allows {} to {}",
                                 first, last));
  }
  binding.address.port = *port;
}

mad::Hold CmHost::claim(Binding& binding) {
  if (binding.address.port == 0) {
    choose_port(binding);
  } else if (const Binding* rival = ports_.rival_of(binding, binding.reuses_address)) {
    throw in_use(binding, *rival);
  }
  ports_.add(binding);
  return mad::hold_until([this, &binding] { ports_.remove(binding); });
}

void CmHost::check_exclusive(const Binding& binding) const {
  if (const Binding* rival = ports_.rival_of(binding, false)) throw in_use(binding, *rival);
}

void CmHost::remove_device(const Adapter& adapter) {
  early_.remove_if([&](const EarlyRequest& request) { return &request.adapter == &adapter; });
  for (const auto& [number, id] : ids_) {
    if (id->device() == &adapter) id->remove_device();
  }
}

CmHost::Admission CmHost::admit(Adapter& adapter, const Connection& connection) {
  const uint64_t service = connection->path().service_id.get();
  std::optional<Endpoints> endpoints = read_ip_header(connection->remote().private_data);
  if (!endpoints || service > UINT32_MAX) return refusal_of(adapter, connection);
  SocketAddress& destination = endpoints->destination;
  destination.port = service;
  // Only the device itself can reach a listener by a loopback address that is not its own.
  const mad::Peer& peer = connection->peer();
  const bool is_local = destination.is_loopback() && peer.local == peer.remote;
  if (destination.is_wildcard()) return refusal_of(adapter, connection);
  if (!is_local && !adapter.device().port().has_address(destination.ip))
    return refusal_of(adapter, connection);

  const Binding* binding = binding_for(connection, destination);
  if (binding == nullptr) return refusal_of(adapter, connection);
  return binding->on_request ? binding->on_request(adapter, connection, *endpoints)
                             : hold(adapter, connection, *endpoints);
}

const CmHost::Binding* CmHost::binding_for(const Connection& connection,
                                           const SocketAddress& destination) const {
  return ports_.receiver_for(connection->path().service_id.get() >> 16, destination);
}

/// Linux finds a listener by its device and service id, and only then compares addresses. So it
/// says that there is no listener only if the device has none on that port, whatever the address.
CmHost::Admission CmHost::refusal_of(const Adapter& adapter, const Connection& connection) const {
  const uint64_t service = connection->path().service_id.get();
  if (service > UINT32_MAX) return Admission::kNoListener;
  const bool has_listener = std::ranges::any_of(
      ports_.listeners_on(service >> 16, service & UINT16_MAX), [&](const Binding* listener) {
        return !listener->is_specific || adapter.device().port().has_address(listener->address.ip);
      });
  return has_listener ? Admission::kRefused : Admission::kNoListener;
}

CmHost::Admission CmHost::hold(Adapter& adapter, const Connection& connection,
                               const Endpoints& endpoints) {
  if (early_.size() >= kMaxEarlyRequests) return refusal_of(adapter, connection);
  const auto request = early_.insert(
      early_.end(),
      {adapter, connection, endpoints, std::make_unique<mad::Timer>(adapter.qp1().clock())});
  request->timer->start(kEarlyRequestPatience, [this, request] {
    const bool has_listener =
        refusal_of(request->adapter, request->connection) == Admission::kRefused;
    request->connection->reject(has_listener ? mad::cm::kByApplication : mad::cm::kNoListener);
    early_.erase(request);
  });
  return Admission::kTaken;
}

void CmHost::admit_early_requests() {
  early_.remove_if([this](const EarlyRequest& request) {
    // Its sender may have given up meanwhile.
    if (request.connection->state() != mad::Connection::State::kRequestReceived) return true;
    const Binding* binding = binding_for(request.connection, request.endpoints.destination);
    return binding != nullptr && binding->on_request &&
           binding->on_request(request.adapter, request.connection, request.endpoints) ==
               Admission::kTaken;
  });
}

}  // namespace urnic::ctrl
