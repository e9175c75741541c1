#include "dataplane/links/overlay.h"

#include <rte_mbuf.h>
#include <sys/socket.h>

#include "dataplane/links/kernel_port.h"
#include "dataplane/links/offloads.h"

namespace urnic::dataplane {
namespace {

/// How often an lcore asks again for a next hop that it lacks.
constexpr auto kNextHopRetry = std::chrono::milliseconds(5);

/// Gives the network something to spread flows by, as the inner headers are hidden from it.
uint16_t source_port_for(const wire::Headers& inner) {
  if (inner.udp != nullptr) return 0xc000 | inner.udp->source_port.get();
  return 0xc000 | (inner.tcp != nullptr ? inner.tcp->source_port.get() : 0);
}

}  // namespace

OverlayLink::OverlayLink(std::vector<OverlayQueue*> queues, const Link& underlay,
                         const std::string& underlay_interface,
                         std::function<bool()> underlay_is_up)
    : queues_(std::move(queues)), underlay_(underlay), underlay_is_up_(std::move(underlay_is_up)) {
  traits_ = {.driver = "vxlan",
             .is_in_memory = true,
             .burst_frames = underlay.traits().burst_frames,
             .modelled_trust = underlay.traits().modelled_trust};
  give_each_lcore_a_queue(queues_.size());
  // If the kernel has a VXLAN interface, it holds the port itself.
  if (!underlay_interface.empty()) {
    held_ports_ = {hold_udp_port(underlay_interface, AF_INET, wire::kVxlanPort),
                   hold_udp_port(underlay_interface, AF_INET6, wire::kVxlanPort)};
  }
}

OverlayQueue::OverlayQueue(uint32_t vni, Underlay& underlay, const Mempool& pool)
    : vni_(vni), underlay_(underlay), pool_(pool) {
  stations_.reserve(OverlayTable::kMaxStations);
}

/// Each station is then reported once more, so the control thread hears of whatever it has missed.
void OverlayQueue::set_table(const OverlayTable& table) {
  remotes_ = table.remotes;
  stations_.clear();
  for (const OverlayTable::Station& station : table.stations) stations_.push_back({station});
}

std::vector<OverlayQueue::KnownStation>::iterator OverlayQueue::place_of(
    const wire::MacAddress& mac) {
  return std::ranges::lower_bound(stations_, mac.bytes, {},
                                  [](const KnownStation& station) { return station.mac.bytes; });
}

void OverlayQueue::learn(const wire::MacAddress& mac, const wire::IpAddress& address) {
  if (mac.is_group() || address.is_multicast() || address.is_unspecified()) return;
  auto station = place_of(mac);
  if (station == stations_.end() || station->mac != mac) {
    if (stations_.size() == OverlayTable::kMaxStations) return;
    station = stations_.insert(station, KnownStation{{.mac = mac}});
  }
  if (station->endpoint.address != address) {
    const auto remote = std::ranges::find(remotes_, address, &OverlayTable::Endpoint::address);
    *station = {{mac, remote != remotes_.end() ? *remote : OverlayTable::Endpoint{address}}};
  }
  const Time now = underlay_.now();
  if (now >= station->report_arrival_at && underlay_.report(vni_, {mac, address, false})) {
    station->report_arrival_at = now + StationReport::kInterval;
  }
}

void OverlayQueue::report_sending(KnownStation& station) {
  const Time now = underlay_.now();
  if (now < station.report_sending_at) return;
  const bool is_reported = underlay_.report(vni_, {station.mac, station.endpoint.address, true});
  const bool is_settled = is_reported && station.endpoint.next_hop;
  station.report_sending_at = now + (is_settled ? StationReport::kInterval : kNextHopRetry);
}

bool OverlayQueue::accept(const wire::Packet& packet) {
  rte_mbuf* frame = pool_.make_frame({packet.tunnel_payload});
  if (frame == nullptr) return false;
  learn(packet.inner.ethernet->source, packet.outer.source());
  if ((packet.outer.traffic_class() & wire::kEcnMask) == wire::kEcnCongested) {
    mark_congestion(bytes_in(frame), wire::parse(bytes_in(frame)).outer);
  }
  arrived_.push(frame);
  return true;
}

unsigned OverlayQueue::send(std::span<rte_mbuf*> frames) {
  unsigned taken = 0;
  for (; taken < frames.size() && underlay_.has_room_to_send(); ++taken) {
    const wire::Bytes frame = bytes_in(frames[taken]);
    const wire::MacAddress& destination = destination_of(frames[taken]);
    const auto known = place_of(destination);
    if (known == stations_.end() || known->mac != destination) {
      for (const OverlayTable::Endpoint& remote : remotes_) send_to(remote, frame);
      continue;
    }
    report_sending(*known);
    if (!send_to(known->endpoint, frame)) break;
  }
  free_frames(frames.first(taken));
  return taken;
}

bool OverlayQueue::send_to(const OverlayTable::Endpoint& endpoint, wire::Bytes frame) {
  using wire::Be16;
  if (!endpoint.next_hop) return false;
  const wire::Headers inner = wire::parse(frame).outer;
  const transport::Port& port = underlay_.port();
  const wire::IpRoute route{endpoint.next_hop->source, endpoint.address,
                            port.traffic_class_for(inner.is_ip() ? inner.traffic_class() : 0)};
  const size_t udp_bytes = sizeof(wire::UdpHeader) + sizeof(wire::VxlanHeader) + frame.size();
  std::array<uint8_t, wire::RoceRoute::kMaxBytes + sizeof(wire::VxlanHeader)> headers;
  uint8_t* cursor = headers.data();
  wire::put_ethernet(cursor, port.link_to(endpoint.next_hop->mac), route.ether_type());
  wire::put_ip(cursor, route, wire::kProtocolUdp, udp_bytes);
  wire::put(cursor, wire::UdpHeader{Be16(source_port_for(inner)), Be16(wire::kVxlanPort),
                                    Be16(udp_bytes), Be16(0)});
  wire::put(cursor,
            wire::VxlanHeader{.flags = wire::VxlanHeader::kVniValid, .vni = wire::Be24(vni_)});
  // Over IPv6, Linux drops VXLAN that has no checksum.
  underlay_.send_frame({{headers.data(), cursor}, frame},
                       /*wants_checksums=*/!endpoint.address.is_ipv4());
  return true;
}

}  // namespace urnic::dataplane
