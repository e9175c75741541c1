// To rdma_cm, the daemon's devices are one host: they share its port numbers, a wildcard listen
// hears on all of them, and a destination picks the device. It is for the holder of the control
// lock.
#pragma once

#include <list>
#include <map>
#include <random>

#include "ctrl/adapter.h"
#include "ctrl/rdmacm/cm_ports.h"

namespace urnic::ctrl {

class CmId;

class CmHost {
 public:
  using Admission = mad::ConnectionManager::Admission;
  using Connection = mad::ConnectionManager::Owned;
  using Binding = CmBinding;

  struct Route {
    Adapter* adapter;
    wire::IpAddress source;
    wire::IpAddress destination;
  };

  explicit CmHost(const Adapters& adapters);
  CmHost(const CmHost&) = delete;
  CmHost& operator=(const CmHost&) = delete;
  ~CmHost();

  /// The device that an id takes by binding to the address: null for the wildcard, and for a
  /// loopback address that is no device's. Throws abi::Error if the address cannot be bound.
  [[nodiscard]] Adapter* device_for(const SocketAddress& address) const;
  /// From the device and address in `bound`, if it has a device. Loopback leads from the first
  /// device to itself. Throws abi::Error if there is no route.
  [[nodiscard]] Route route(const Route& bound, const SocketAddress& destination) const;
  /// The number by which programs know the device.
  [[nodiscard]] uint32_t index_of(const Adapter& adapter) const;

  /// Gives the binding a free port if it has none. It must stay in place. Throws abi::Error.
  [[nodiscard]] mad::Hold claim(Binding& binding);
  /// Call it after each change to a binding.
  void update(const Binding& binding) { ports_.update(binding); }
  /// Throws abi::Error if the binding shares its port, as a listener may not.
  void check_exclusive(const Binding& binding) const;

  /// Call it when a binding has started to listen.
  void admit_early_requests();

  /// Every program's, by a number that is never used again.
  [[nodiscard]] const std::map<uint64_t, CmId*>& ids() const { return ids_; }
  /// Lists the id for as long as the result is held.
  [[nodiscard]] mad::Hold enlist(CmId& id) {
    const auto place = ids_.emplace(++last_id_, &id).first;
    return {nullptr, [this, place](void*) { ids_.erase(place); }};
  }

  uint32_t random() { return random_(); }

 private:
  /// A request for a port that is bound but not yet listening. qperf, for one, tells its peer the
  /// port before it listens, and counts on the peer being slower than it is here.
  struct EarlyRequest {
    Adapter& adapter;
    Connection connection;
    Endpoints endpoints;
    std::unique_ptr<mad::Timer> timer;
  };

  /// Whether the address's scope, if it has one, allows the device.
  [[nodiscard]] bool is_in_scope(const Adapter& adapter, const SocketAddress& address) const;
  [[nodiscard]] Route route_to_gid(const SocketAddress& destination) const;
  /// Gives the binding a free ephemeral port. Throws abi::Error if there is none.
  void choose_port(Binding& binding);
  void remove_device(const Adapter& adapter);
  Admission admit(Adapter& adapter, const Connection& connection);
  /// The listener for the request, or else a binding that may yet become one, or else null.
  [[nodiscard]] const Binding* binding_for(const Connection& connection,
                                           const SocketAddress& destination) const;
  /// The answer to a request that no listener takes.
  [[nodiscard]] Admission refusal_of(const Adapter& adapter, const Connection& connection) const;
  Admission hold(Adapter& adapter, const Connection& connection, const Endpoints& endpoints);

  const Adapters& adapters_;
  CmPorts ports_;
  std::map<uint64_t, CmId*> ids_;
  uint64_t last_id_ = 0;
  std::list<EarlyRequest> early_;
  std::mt19937 random_{std::random_device()()};
};

}  // namespace urnic::ctrl
