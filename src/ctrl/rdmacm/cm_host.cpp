#include "ctrl/rdmacm/cm_host.h"

namespace urnic::ctrl {
namespace {

constexpr uint16_t kFirstEphemeralPort = 32768;
constexpr uint16_t kEphemeralPorts = 28232;
/// Less than the time after which the peer asks again.
constexpr std::chrono::seconds kEarlyRequestPatience{2};
constexpr size_t kMaxEarlyRequests = 1024;

/// Whether traffic to `address` is for this binding.
bool covers(const CmHost::Binding& binding, const SocketAddress& address) {
  if (!binding.address.is_wildcard()) return binding.address.ip == address.ip;
  return binding.address.family == address.family ||
         (binding.address.family == AF_INET6 && !binding.is_family_only);
}

abi::Error in_use(const CmHost::Binding& binding) {
  return {EADDRINUSE, binding.address.to_string() + " is in use by another rdma_cm id"};
}

}  // namespace

CmHost::CmHost(const Adapters& adapters) : adapters_(adapters) {
  for (const auto& adapter : adapters_) {
    adapter->set_cm_host(this);
    adapter->management().connections().listen(
        [this, &device = *adapter](const Connection& connection) {
          return admit(device, connection);
        });
  }
}

CmHost::~CmHost() {
  for (const auto& adapter : adapters_) adapter->set_cm_host(nullptr);
  for (const auto& adapter : adapters_) adapter->management().connections().listen({});
}

Adapter* CmHost::owner_of(const wire::IpAddress& address) const {
  if (address.is_unspecified()) return nullptr;  // It would match an empty GID slot.
  for (const auto& adapter : adapters_) {
    if (adapter->device().engine().port().has_address(address)) return adapter.get();
  }
  return nullptr;
}

std::optional<CmHost::Route> CmHost::route(const SocketAddress& source,
                                           const SocketAddress& destination) const {
  const wire::IpAddress& target = destination.ip;
  Adapter* const bound = owner_of(source.ip);
  Adapter* best = bound;
  std::optional<unsigned> best_closeness;
  for (const auto& adapter : adapters_) {
    const std::optional<unsigned> closeness = adapter->management().closeness(target);
    if (bound != nullptr && bound != adapter.get()) continue;
    if (closeness > best_closeness ||
        (best == nullptr && adapter->management().source_for(target))) {
      best = adapter.get();
      best_closeness = closeness;
    }
  }
  if (best == nullptr) return std::nullopt;
  const auto own = bound != nullptr ? source.ip : best->management().source_for(target);
  if (!own || own->is_ipv4() != target.is_ipv4()) return std::nullopt;
  const bool is_local = destination.is_wildcard() || (destination.is_loopback() && !best_closeness);
  return Route{best, *own, is_local ? *own : target};
}

bool CmHost::is_free(const Binding& binding, bool may_share) const {
  const auto [first, last] = bindings_.equal_range({binding.port_space, binding.address.port});
  return std::all_of(first, last, [&](const auto& item) {
    const Binding& other = *item.second;
    return &other == &binding || (may_share && other.reuses_address && !other.on_request) ||
           (!covers(other, binding.address) && !covers(binding, other.address));
  });
}

mad::Hold CmHost::claim(Binding& binding) {
  uint16_t& port = binding.address.port;
  if (port != 0 && !is_free(binding, binding.reuses_address)) throw in_use(binding);
  for (unsigned tries = 0, offset = random(); port == 0; ++tries, ++offset) {
    if (tries == kEphemeralPorts)
      throw abi::Error(EADDRNOTAVAIL, "every ephemeral rdma_cm port is in use");
    port = kFirstEphemeralPort + offset % kEphemeralPorts;
    if (!is_free(binding, false)) port = 0;
  }
  const auto position = bindings_.emplace(Key{binding.port_space, port}, &binding);
  return mad::hold_until([this, position] { bindings_.erase(position); });
}

void CmHost::check_exclusive(const Binding& binding) const {
  if (!is_free(binding, false)) throw in_use(binding);
}

CmHost::Admission CmHost::admit(Adapter& adapter, const Connection& connection) {
  const uint64_t service = connection->path().service_id.get();
  std::optional<Endpoints> endpoints = read_ip_header(connection->remote().private_data);
  if (!endpoints || service > UINT32_MAX) return Admission::kNoListener;
  SocketAddress& destination = endpoints->destination;
  destination.port = service;
  // Only the device itself can reach a listener by a loopback address that is not its own.
  const mad::Peer& peer = connection->peer();
  const bool is_local = destination.is_loopback() && peer.local == peer.remote;
  if (destination.is_wildcard()) return Admission::kNoListener;
  if (!is_local && !adapter.device().engine().port().has_address(destination.ip))
    return Admission::kNoListener;

  const Binding* binding = binding_for(connection, destination);
  if (binding == nullptr) return Admission::kNoListener;
  return binding->on_request ? binding->on_request(adapter, connection, *endpoints)
                             : hold(adapter, connection, *endpoints);
}

const CmHost::Binding* CmHost::binding_for(const Connection& connection,
                                           const SocketAddress& destination) const {
  const Binding* candidate = nullptr;
  const auto [first, last] =
      bindings_.equal_range({connection->path().service_id.get() >> 16, destination.port});
  for (auto item = first; item != last; ++item) {
    const Binding* binding = item->second;
    if (!covers(*binding, destination)) continue;
    if (binding->on_request) return binding;
    if (binding->may_listen) candidate = binding;
  }
  return candidate;
}

CmHost::Admission CmHost::hold(Adapter& adapter, const Connection& connection,
                               const Endpoints& endpoints) {
  if (early_.size() >= kMaxEarlyRequests) return Admission::kNoListener;
  const auto request = early_.insert(
      early_.end(),
      {adapter, connection, endpoints, std::make_unique<mad::Timer>(adapter.management().clock())});
  request->timer->start(kEarlyRequestPatience, [this, request] {
    request->connection->reject(mad::cm::kNoListener);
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
