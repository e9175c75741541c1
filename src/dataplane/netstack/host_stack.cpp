#include "dataplane/netstack/host_stack.h"

#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>

#include <algorithm>

#include "wire/checksum.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;
using wire::Be16;
using wire::IpAddress;
using wire::MacAddress;

constexpr uint8_t option_for(uint8_t message_type) {
  return message_type == ND_NEIGHBOR_SOLICIT ? ND_OPT_SOURCE_LINKADDR : ND_OPT_TARGET_LINKADDR;
}

std::optional<MacAddress> find_link_address(wire::Bytes options, uint8_t type) {
  while (const auto* option = wire::take<LinkAddressOption>(options)) {
    if (option->type == type && option->units == 1) return option->mac;
    const size_t further = (option->units - size_t{1}) * sizeof(LinkAddressOption);
    if (option->units == 0 || further > options.size()) break;
    options = options.subspan(further);
  }
  return std::nullopt;
}

}  // namespace

HostStack::HostStack(HostSide& device, const config::DeviceSettings& settings)
    : device_(device), frame_(device.port.max_frame_bytes()) {
  configure(settings);
}

bool HostStack::configure(const config::DeviceSettings& settings) {
  addresses_ = settings.addresses;
  routes_ = {{.network = {device_.port.gids.front(), 64}}};
  std::vector<IpAddress> gids;
  for (const config::Address& address : addresses_) {
    routes_.push_back({.network = address});
    gids.push_back(address.ip);
  }
  routes_.insert(routes_.end(), settings.routes.begin(), settings.routes.end());
  std::stable_sort(routes_.begin(), routes_.end(),
                   [](const config::Route& one, const config::Route& other) {
                     return one.network.prefix_bits() > other.network.prefix_bits();
                   });
  neighbours_.set_static(settings.neighbours);
  return device_.port.set_addresses(gids);
}

const config::Route* HostStack::route_to(const IpAddress& destination) const {
  const auto found = std::ranges::find_if(
      routes_, [&](const config::Route& route) { return route.network.covers(destination); });
  if (found == routes_.end()) return nullptr;
  // A loopback address never leaves through a gateway.
  const bool is_loopback =
      destination.is_ipv4() ? destination.ipv4()[0] == 127 : destination.common_bits({}) >= 127;
  return found->gateway && is_loopback ? nullptr : &*found;
}

std::optional<unsigned> HostStack::closeness(const IpAddress& address) const {
  if (device_.port.has_address(address)) return 128;
  const config::Route* route = route_to(address);
  return route != nullptr ? std::optional(route->network.prefix_bits()) : std::nullopt;
}

IpAddress HostStack::next_hop(const IpAddress& destination) const {
  const config::Route* route = route_to(destination);
  return route != nullptr ? route->gateway.value_or(destination) : destination;
}

std::optional<IpAddress> HostStack::source_for(const IpAddress& destination) const {
  const IpAddress hop = next_hop(destination);
  const auto merit = [&](const IpAddress& own) {
    return std::tuple(own.is_link_local() == destination.is_link_local(), own.common_bits(hop),
                      own.common_bits(destination));
  };
  std::optional<IpAddress> best;
  for (const IpAddress& own : device_.port.gids) {
    if (own.is_ipv4() != destination.is_ipv4() || own.is_unspecified()) continue;
    if (!best || merit(own) > merit(*best)) best = own;
  }
  return best;
}

bool HostStack::answers_for(const IpAddress& address) const {
  const auto is_kernels = [&](const config::Address& own) {
    return own.ip == address && own.shared_with_kernel;
  };
  return device_.port.has_address(address) && std::ranges::none_of(addresses_, is_kernels);
}

std::optional<MacAddress> HostStack::resolve(const IpAddress& source, const IpAddress& destination,
                                             NeighbourTable::Use use) {
  if (destination.is_multicast()) return destination.multicast_mac();
  if (device_.port.has_address(destination)) return device_.port.mac;
  const IpAddress hop = next_hop(destination);
  const NeighbourTable::Answer answer = neighbours_.look_up(hop, device_.clock.now(), use);
  if (!answer.request_is_due) return answer.mac;

  device_.counters.add(Counter::kNeighbourRequests);
  if (hop.is_ipv4()) {
    send_arp(ARPOP_REQUEST, MacAddress::broadcast(), source, hop);
  } else {
    const IpAddress group = hop.solicited_node();
    // An IPv4 route can have an IPv6 gateway, which is asked from the link-local address.
    const IpAddress& asker = source.is_ipv4() ? device_.port.gids.front() : source;
    send_discovery(ND_NEIGHBOR_SOLICIT, 0, group.multicast_mac(), {asker, group}, hop);
  }
  return answer.mac;
}

/// Whoever asks for one of our addresses is about to talk to it, so is worth a new entry.
void HostStack::learn(const IpAddress& address, const MacAddress& mac, bool asks_for_us) {
  if (address.is_unspecified() || address.is_multicast() || mac.is_group() ||
      device_.port.has_address(address))
    return;
  neighbours_.confirm(address, mac, device_.clock.now(), asks_for_us);
}

std::vector<IpAddress> HostStack::answered_addresses() const {
  std::vector<IpAddress> answered = device_.port.addresses();
  std::erase_if(answered, [&](const IpAddress& address) { return !answers_for(address); });
  return answered;
}

void HostStack::handle_arp(const wire::Headers& headers) {
  wire::Bytes body = headers.ether_payload;
  const auto* arp = wire::take<ArpPacket>(body);
  const IpAddress sender = IpAddress::from_ipv4(arp->sender);
  const IpAddress target = IpAddress::from_ipv4(arp->target);
  learn(sender, arp->sender_mac, device_.port.has_address(target));
  if (arp->operation.get() == ARPOP_REQUEST && answers_for(target)) {
    device_.counters.add(Counter::kNeighbourReplies);
    send_arp(ARPOP_REPLY, arp->sender_mac, target, sender);
  }
}

void HostStack::answer_echo(const wire::Headers& headers) {
  device_.counters.add(Counter::kEchoReplies);
  send_icmp(headers.ethernet->source, {headers.destination(), headers.source()},
            headers.ipv6 != nullptr ? ICMP6_ECHO_REPLY : ICMP_ECHOREPLY,
            headers.ip_payload.subspan(sizeof(IcmpHeader)));
}

void HostStack::handle_discovery(const wire::Headers& headers) {
  const uint8_t type = headers.ip_payload[0];
  wire::Bytes rest = headers.ip_payload.subspan(sizeof(IcmpHeader));
  const auto* message = wire::take<Discovery>(rest);
  const MacAddress mac =
      find_link_address(rest, option_for(type)).value_or(headers.ethernet->source);
  const IpAddress source = headers.source();
  learn(type == ND_NEIGHBOR_ADVERT ? message->target : source, mac,
        device_.port.has_address(message->target));
  if (type == ND_NEIGHBOR_ADVERT || !answers_for(message->target)) return;

  device_.counters.add(Counter::kNeighbourReplies);
  if (source.is_unspecified()) {
    // Another node is checking that the address is free, and has none to be answered at.
    const IpAddress all_nodes{{0xff, 0x02, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
    send_discovery(ND_NEIGHBOR_ADVERT, Discovery::kOverride, all_nodes.multicast_mac(),
                   {message->target, all_nodes}, message->target);
  } else {
    send_discovery(ND_NEIGHBOR_ADVERT, Discovery::kOverride | Discovery::kSolicited, mac,
                   {message->target, source}, message->target);
  }
}

void HostStack::send_arp(uint16_t operation, const MacAddress& to, const IpAddress& source,
                         const IpAddress& target) {
  uint8_t* cursor = frame_.data();
  wire::put_ethernet(cursor, device_.port.link_to(to), wire::kEtherTypeArp);
  wire::put(cursor, ArpPacket{.operation = Be16(operation),
                              .sender_mac = device_.port.mac,
                              .sender = source.ipv4(),
                              .target_mac = to.is_group() ? MacAddress{} : to,
                              .target = target.ipv4()});
  device_.send({frame_.data(), cursor});
}

void HostStack::send_discovery(uint8_t type, uint32_t flags, const MacAddress& to,
                               wire::IpRoute route, const IpAddress& target) {
  const struct {
    Discovery message;
    LinkAddressOption option;
  } body{{wire::Be32(flags), target}, {option_for(type), 1, device_.port.mac}};
  route.hop_limit = Discovery::kHopLimit;
  send_icmp(to, route, type, wire::bytes_of(body));
}

void HostStack::send_icmp(const MacAddress& to, const wire::IpRoute& route, uint8_t type,
                          wire::Bytes body) {
  uint8_t* cursor = frame_.data();
  wire::put_ethernet(cursor, device_.port.link_to(to), route.ether_type());
  wire::put_ip(cursor, route, route.source.is_ipv4() ? wire::kProtocolIcmp : wire::kProtocolIcmpv6,
               sizeof(IcmpHeader) + body.size());
  uint8_t* message = cursor;
  wire::put(cursor, IcmpHeader{type, 0, Be16(0)});
  wire::put_bytes(cursor, body);
  reinterpret_cast<IcmpHeader*>(message)->checksum.set(
      icmp_checksum(route.source, route.destination, {message, cursor}));
  device_.send({frame_.data(), cursor});
}

}  // namespace urnic::dataplane
