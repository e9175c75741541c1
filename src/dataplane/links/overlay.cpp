#include "dataplane/links/overlay.h"

#include <rte_mbuf.h>
#include <sys/socket.h>

#include "dataplane/device.h"
#include "dataplane/links/kernel_port.h"
#include "dataplane/pipeline/offloads.h"
#include "wire/checksum.h"

namespace urnic::dataplane {
namespace {

constexpr size_t kMaxArrived = size_t{3} * kBurst;
constexpr auto kStationLifetime = std::chrono::minutes(5);

/// Gives the network something to spread flows by, as the inner headers are hidden from it.
uint16_t source_port_for(const wire::Headers& inner) {
  if (inner.udp != nullptr) return 0xc000 | inner.udp->source_port.get();
  return 0xc000 | (inner.tcp != nullptr ? inner.tcp->source_port.get() : 0);
}

}  // namespace

OverlayLink::OverlayLink(config::Overlay settings, Device& underlay, const Mempool& pool)
    : settings_(std::move(settings)), underlay_(underlay), pool_(pool) {
  traits_ = {.driver = "vxlan"};
  arrived_.reserve(kMaxArrived);
  stations_.reserve(kMaxLearned);
  underlay_.overlays().emplace(settings_.vni, this);
  // If the kernel has a VXLAN interface, it holds the port itself.
  if (const std::string& interface = underlay_.settings().interface; !interface.empty()) {
    silencers_ = {hold_udp_port(interface, AF_INET, wire::kVxlanPort),
                  hold_udp_port(interface, AF_INET6, wire::kVxlanPort)};
  }
}

OverlayLink::~OverlayLink() {
  underlay_.overlays().erase(settings_.vni);
  rte_pktmbuf_free_bulk(arrived_.data(), arrived_.size());
}

bool OverlayLink::is_up() { return underlay_.is_up(); }

std::vector<OverlayLink::Station>::iterator OverlayLink::place_of(const wire::MacAddress& mac) {
  return std::ranges::lower_bound(stations_, mac.bytes, {},
                                  [](const Station& station) { return station.mac.bytes; });
}

void OverlayLink::learn(const wire::MacAddress& mac, const wire::IpAddress& endpoint) {
  if (mac.is_group() || endpoint.is_multicast() || endpoint.is_unspecified()) return;
  const Station station{mac, endpoint, underlay_.engine().now()};
  if (const auto place = place_of(mac); place != stations_.end() && place->mac == mac) {
    *place = station;
  } else if (stations_.size() < kMaxLearned) {
    stations_.insert(place, station);
  }
}

void OverlayLink::maintain(transport::Time now) {
  std::erase_if(stations_,
                [&](const Station& station) { return now - station.last_seen > kStationLifetime; });
  // A broadcast does not wait for ARP, so the remotes are kept resolved.
  for (const wire::IpAddress& remote : settings_.remotes) {
    if (const auto source = underlay_.host().source_for(remote)) {
      underlay_.host().resolve(*source, remote, NeighbourTable::Use::kContinuous);
    }
  }
}

bool OverlayLink::accept(const wire::Packet& packet) {
  rte_mbuf* frame =
      arrived_.size() < kMaxArrived ? pool_.make_frame({packet.tunnel_payload}) : nullptr;
  if (frame == nullptr) return false;
  learn(packet.inner.ethernet->source, packet.outer.source());
  if ((packet.outer.traffic_class() & wire::kEcnMask) == wire::kEcnCongested) {
    mark_congestion(bytes_in(frame), wire::parse(bytes_in(frame)).outer);
  }
  arrived_.push_back(frame);
  return true;
}

unsigned OverlayLink::receive(std::span<rte_mbuf*> frames) {
  const auto count = static_cast<ptrdiff_t>(std::min(frames.size(), arrived_.size()));
  std::copy_n(arrived_.begin(), count, frames.begin());
  arrived_.erase(arrived_.begin(), arrived_.begin() + count);
  return count;
}

unsigned OverlayLink::send(std::span<rte_mbuf*> frames) {
  unsigned taken = 0;
  for (; taken < frames.size() && underlay_.has_room_to_send(); ++taken) {
    const wire::Bytes frame = bytes_in(frames[taken]);
    const auto& destination = *reinterpret_cast<const wire::MacAddress*>(frame.data());
    const auto known = place_of(destination);
    if (known == stations_.end() || known->mac != destination) {
      for (const wire::IpAddress& remote : settings_.remotes) send_to(remote, frame);
    } else if (!send_to(known->endpoint, frame)) {
      break;
    }
  }
  rte_pktmbuf_free_bulk(frames.data(), taken);
  return taken;
}

bool OverlayLink::send_to(const wire::IpAddress& endpoint, wire::Bytes frame) {
  using wire::Be16;
  HostStack& host = underlay_.host();
  const std::optional<wire::IpAddress> source = host.source_for(endpoint);
  const std::optional<wire::MacAddress> next_hop =
      source ? host.resolve(*source, endpoint, NeighbourTable::Use::kContinuous) : std::nullopt;
  if (!next_hop) return false;

  const wire::Headers inner = wire::parse(frame).outer;
  const transport::Port& port = underlay_.engine().port();
  const wire::IpRoute route{*source, endpoint,
                            port.traffic_class_for(inner.is_ip() ? inner.traffic_class() : 0)};
  const size_t udp_bytes = sizeof(wire::UdpHeader) + sizeof(wire::VxlanHeader) + frame.size();
  std::array<uint8_t, wire::RoceRoute::kMaxBytes + sizeof(wire::VxlanHeader)> headers;
  uint8_t* cursor = headers.data();
  wire::put_ethernet(cursor, port.link_to(*next_hop), route.ether_type());
  wire::put_ip(cursor, route, wire::kProtocolUdp, udp_bytes);
  uint8_t* const udp = cursor;
  wire::put(cursor, wire::UdpHeader{Be16(source_port_for(inner)), Be16(wire::kVxlanPort),
                                    Be16(udp_bytes), Be16(0)});
  wire::put(cursor, wire::VxlanHeader{.flags = wire::VxlanHeader::kVniValid,
                                      .vni = wire::Be24(settings_.vni)});
  // Over IPv6, Linux drops VXLAN that has no checksum.
  if (!endpoint.is_ipv4()) {
    const uint16_t sum = wire::Checksum()
                             .add_pseudo_header(*source, endpoint, wire::kProtocolUdp, udp_bytes)
                             .add({udp, cursor})
                             .add(frame)
                             .finish();
    reinterpret_cast<wire::UdpHeader*>(udp)->checksum.set(sum != 0 ? sum : 0xffff);
  }
  underlay_.send_frame({{headers.data(), cursor}, frame});
  return true;
}

}  // namespace urnic::dataplane
