// Which rdma_cm ids hold which ports. Any number of ids can share a port, so the bindings are
// indexed, and no question here visits them all. It is for the holder of the control lock.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <tuple>

#include "ctrl/adapter.h"
#include "ctrl/rdmacm/cm_address.h"

namespace urnic::ctrl {

/// An id's claim to a port.
struct CmBinding {
  uint16_t port_space = 0;
  SocketAddress address;
  bool is_specific = false;  ///< the address is a device's, though it may be in 127.0.0.0/8
  bool reuses_address = false;
  bool is_family_only = false;
  bool may_listen = false;  ///< it is bound, and has taken no other step
  /// Set while it listens.
  std::function<mad::ConnectionManager::Admission(Adapter&, const mad::ConnectionManager::Owned&,
                                                  const Endpoints&)>
      on_request;
};

class CmPorts {
 public:
  /// The binding must stay in place until it is removed.
  void add(const CmBinding& binding);
  void remove(const CmBinding& binding);
  /// Indexes a binding again after a change to it. It ignores one that has not been added.
  void update(const CmBinding& binding);

  /// Another binding that keeps this one from its port, or null.
  [[nodiscard]] const CmBinding* rival_of(const CmBinding& binding, bool may_share) const;
  /// The lowest port from `first` to `last` on which the binding would have no rival.
  [[nodiscard]] std::optional<uint16_t> free_port(const CmBinding& binding, unsigned first,
                                                  unsigned last) const;

  /// The listener for a request, or else a binding that may yet become one, or else null.
  [[nodiscard]] const CmBinding* receiver_for(uint16_t port_space,
                                              const SocketAddress& destination) const;
  /// Listeners cannot share an address, so a port has few.
  [[nodiscard]] std::vector<const CmBinding*> listeners_on(uint16_t port_space,
                                                           uint16_t port) const;

 private:
  using Ip = std::array<uint8_t, 16>;

  /// All that decides whether two bindings can have one port. There are few kinds, since only a
  /// device's address makes one of its own.
  struct Kind {
    explicit Kind(const CmBinding& binding);
    [[nodiscard]] bool clashes_with(const Kind& other) const;
    bool operator<(const Kind& other) const;

    uint16_t port_space;
    sa_family_t family;
    bool is_family_only;
    bool is_specific;
    Ip ip;  ///< zero unless it is specific
  };

  /// By port, and then by whether the binding shares it, so that one which does not comes first.
  using Holders = std::multimap<std::pair<uint16_t, bool>, const CmBinding*>;
  static constexpr unsigned kWordBits = 64;
  struct Claims {
    Holders holders;
    std::array<uint64_t, (UINT16_MAX + 1) / kWordBits> held_ports{};  ///< a bit for each port
  };
  using Kinds = std::map<Kind, Claims>;

  /// The port space, the port, whether the binding listens yet, and the destinations that it takes.
  /// A zero address is every address, and AF_UNSPEC is every family.
  using Reach = std::tuple<uint16_t, uint16_t, bool, Ip, sa_family_t>;
  using Receivers = std::multimap<Reach, const CmBinding*>;

  /// Where a binding is indexed, which its fields no longer say once they have changed.
  struct Entry {
    Kinds::iterator kind;
    Holders::iterator holder;
    std::optional<Receivers::iterator> receiver;
  };

  Kinds kinds_;
  Receivers receivers_;
  std::map<const CmBinding*, Entry> entries_;
};

}  // namespace urnic::ctrl
