#include "ctrl/rdmacm/cm_ports.h"

#include <bit>

namespace urnic::ctrl {

CmPorts::Kind::Kind(const CmBinding& binding)
    : port_space(binding.port_space),
      family(binding.address.family),
      is_family_only(binding.is_family_only),
      is_specific(binding.is_specific),
      ip(is_specific ? binding.address.ip.bytes : Ip{}) {}

/// The rule is Linux's for rdma_cm, which is stricter than that for sockets.
bool CmPorts::Kind::clashes_with(const Kind& other) const {
  if (port_space != other.port_space) return false;
  if (is_family_only && other.is_family_only && family != other.family) return false;
  return !is_specific || !other.is_specific || ip == other.ip;
}

bool CmPorts::Kind::operator<(const Kind& other) const {
  return std::tie(port_space, family, is_family_only, is_specific, ip) <
         std::tie(other.port_space, other.family, other.is_family_only, other.is_specific,
                  other.ip);
}

void CmPorts::add(const CmBinding& binding) {
  const SocketAddress& address = binding.address;
  const bool listens = binding.on_request != nullptr;
  Entry entry{kinds_.try_emplace(Kind(binding)).first};
  Claims& claims = entry.kind->second;
  entry.holder =
      claims.holders.emplace(std::pair(address.port, binding.reuses_address && !listens), &binding);
  claims.held_ports[address.port / kWordBits] |= uint64_t{1} << address.port % kWordBits;
  // On RoCE, every request has IP addresses.
  if ((listens || binding.may_listen) && address.family != AF_IB) {
    const bool is_wildcard = address.is_wildcard();
    const Reach reach{binding.port_space, address.port, listens,
                      is_wildcard ? Ip{} : address.ip.bytes,
                      is_wildcard && binding.is_family_only ? address.family : AF_UNSPEC};
    entry.receiver = receivers_.emplace(reach, &binding);
  }
  entries_.emplace(&binding, entry);
}

void CmPorts::remove(const CmBinding& binding) {
  const Entry entry = entries_.extract(&binding).mapped();
  if (entry.receiver) receivers_.erase(*entry.receiver);
  Claims& claims = entry.kind->second;
  const uint16_t port = entry.holder->first.first;
  claims.holders.erase(entry.holder);
  if (!claims.holders.contains({port, false}) && !claims.holders.contains({port, true}))
    claims.held_ports[port / kWordBits] &= ~(uint64_t{1} << port % kWordBits);
  if (claims.holders.empty()) kinds_.erase(entry.kind);
}

void CmPorts::update(const CmBinding& binding) {
  if (!entries_.contains(&binding)) return;
  remove(binding);
  add(binding);
}

const CmBinding* CmPorts::rival_of(const CmBinding& binding, bool may_share) const {
  const Kind own_kind(binding);
  const uint16_t port = binding.address.port;
  for (const auto& [kind, claims] : kinds_) {
    if (!kind.clashes_with(own_kind)) continue;
    auto holder = claims.holders.lower_bound({port, false});
    if (holder != claims.holders.end() && holder->second == &binding) ++holder;
    if (holder == claims.holders.end()) continue;
    const auto [held_port, shares] = holder->first;
    if (held_port == port && !(may_share && shares)) return holder->second;
  }
  return nullptr;
}

std::optional<uint16_t> CmPorts::free_port(const CmBinding& binding, unsigned first,
                                           unsigned last) const {
  const Kind own_kind(binding);
  for (unsigned port = first; port <= last;) {
    uint64_t held = 0;
    for (const auto& [kind, claims] : kinds_) {
      if (kind.clashes_with(own_kind)) held |= claims.held_ports[port / kWordBits];
    }
    const unsigned next_word = (port / kWordBits + 1) * kWordBits;
    port += std::countr_one(held >> port % kWordBits);
    if (port < next_word && port <= last) return port;
  }
  return std::nullopt;
}

const CmBinding* CmPorts::receiver_for(uint16_t port_space,
                                       const SocketAddress& destination) const {
  const uint16_t port = destination.port;
  for (const bool listens : {true, false}) {
    for (const Reach& reach : {Reach{port_space, port, listens, destination.ip.bytes, AF_UNSPEC},
                               Reach{port_space, port, listens, Ip{}, destination.family},
                               Reach{port_space, port, listens, Ip{}, AF_UNSPEC}}) {
      if (const auto found = receivers_.find(reach); found != receivers_.end())
        return found->second;
    }
  }
  return nullptr;
}

std::vector<const CmBinding*> CmPorts::listeners_on(uint16_t port_space, uint16_t port) const {
  std::vector<const CmBinding*> listeners;
  for (auto next = receivers_.lower_bound({port_space, port, true, Ip{}, AF_UNSPEC});
       next != receivers_.end(); ++next) {
    const CmBinding* binding = next->second;
    if (binding->port_space != port_space || binding->address.port != port) break;
    listeners.push_back(binding);
  }
  return listeners;
}

}  // namespace urnic::ctrl
