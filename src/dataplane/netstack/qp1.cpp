#include "dataplane/netstack/qp1.h"

#include <endian.h>

#include <bit>
#include <random>

#include "abi/error.h"
#include "transport/timeouts.h"
#include "wire/icrc.h"

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;
using transport::Counter;
using wire::IpAddress;

constexpr size_t kMaxAwaitingMac = 256;
constexpr auto kMacTimeout = 1s;

uint32_t random_word() { return std::random_device()(); }

uint64_t guid_of(const wire::MacAddress& mac) {
  return be64toh(std::bit_cast<uint64_t>(mac.eui64()));
}

mad::PortTotals totals_in(const transport::Counters& counters) {
  uint64_t damaged = 0;
  for (size_t index = 0; index < counters.values.size(); ++index) {
    if (is_damage(static_cast<Counter>(index))) damaged += counters.values[index];
  }
  return {counters[Counter::kTxBytes],
          counters[Counter::kRxBytes],
          counters[Counter::kTxPackets],
          counters[Counter::kRxPackets],
          counters[Counter::kTxMulticast],
          counters[Counter::kRxMulticast],
          damaged,
          counters[Counter::kDropTxOverflow],
          counters[Counter::kDropBadPkey]};
}

mad::BroadcastGroup fitted_to(const transport::Port& port, mad::BroadcastGroup group) {
  group.mtu = std::min<uint8_t>(group.mtu, port.active_mtu());
  return group;
}

}  // namespace

struct Qp1::Resolution {
  IpAddress source;
  IpAddress destination;
  mad::Time deadline;
  Resolved done;
  std::optional<mad::Timer> timer;
};

Qp1::Qp1(const config::DeviceSettings& settings, HostSide& device, HostStack& host, Groups& groups,
         std::function<transport::Counters()> all_counters)
    : settings_(settings),
      device_(device),
      host_(host),
      groups_(groups),
      broadcast_(fitted_to(device.port, settings.broadcast)),
      agent_(
          device_.clock, [this](const mad::Peer& peer, wire::Bytes mad) { transmit(peer, mad); },
          random_word()),
      connections_(agent_, {guid_of(settings.mac), random_word(),
                            transport::kShortestAckTimeoutCode, fitted_to(device.port, {})}),
      multicast_(agent_, administrator_peer(), broadcast_),
      performance_(agent_, [read = std::move(all_counters)] { return totals_in(read()); }) {
  if (!settings.administrator || !device.port.has_address(*settings.administrator)) return;
  administrator_.emplace(
      agent_,
      mad::Administrator::Setup{
          guid_of(settings.mac), settings.name, broadcast_, [this] { return known_addresses(); },
          [this](const IpAddress& address) { return closeness(address).has_value(); }});
}

std::optional<mad::Peer> Qp1::administrator_peer() const {
  const auto source = settings_.administrator ? source_for(*settings_.administrator) : std::nullopt;
  if (!source) return std::nullopt;
  return mad::Peer{*source, *settings_.administrator};
}

mad::PathRecord Qp1::path(const IpAddress& source, const IpAddress& destination) const {
  mad::PathRecord record =
      mad::PathRecord::between(source, destination, fitted_to(device_.port, settings_.broadcast));
  if (device_.port.has_address(destination)) record.packet_lifetime = mad::Selected::exactly(0);
  return record;
}

void Qp1::follow_mtu() {
  broadcast_ = fitted_to(device_.port, settings_.broadcast);
  connections_.set_mtu(device_.port.active_mtu());
  multicast_.set_mtu(broadcast_.mtu);
  if (administrator_) administrator_->set_mtu(broadcast_.mtu);
}

std::vector<IpAddress> Qp1::known_addresses() const {
  std::vector<IpAddress> addresses = device_.port.addresses();
  for (const Neighbour& neighbour : host_.neighbours()) addresses.push_back(neighbour.address);
  return addresses;
}

mad::Hold Qp1::resolve(const IpAddress& source, const IpAddress& destination, mad::Time timeout,
                       Resolved done) {
  const auto resolution = std::make_shared<Resolution>();
  resolution->source = source;
  resolution->destination = destination;
  resolution->deadline = device_.clock.now() + timeout;
  resolution->done = std::move(done);
  resolution->timer.emplace(device_.clock).start({}, [this, &held = *resolution] {
    poll(held, 20us);
  });
  return resolution;
}

void Qp1::poll(Resolution& resolution, mad::Time pause) {
  const std::optional<wire::MacAddress> mac =
      host_.resolve(resolution.source, resolution.destination);
  if (mac || device_.clock.now() >= resolution.deadline)
    return std::exchange(resolution.done, {})(mac);
  resolution.timer->start(pause, [this, &resolution, pause] {
    poll(resolution, std::min<mad::Time>(2 * pause, 10ms));
  });
}

mad::Hold Qp1::join(mad::MulticastClient::Join request, std::optional<wire::Qpn> qp) {
  if (!request.group.is_multicast()) {
    throw abi::Error(EINVAL, request.group.to_string() + " is not a multicast group");
  }
  if (!request.send_only) request.attachment = groups_.subscribe(request.group, qp);
  follow_mtu();
  return multicast_.join(std::move(request));
}

void Qp1::handle(const wire::Headers& headers) {
  const wire::RocePacket& packet = headers.roce;
  mad::Received received{
      .peer = {packet.destination(), packet.source(), wire::Qpn{packet.deth().source_qp.get()},
               headers.ethernet->source},
      .message = mad::Message(packet.payload),
      .is_ipv6 = packet.is_ipv6()};
  std::ranges::copy_backward(packet.ip_header(), received.header_area.end());
  follow_mtu();
  agent_.handle(std::move(received));
}

void Qp1::transmit(const mad::Peer& peer, wire::Bytes mad) {
  if (const auto mac = peer.mac ? peer.mac : host_.resolve(peer.local, peer.remote)) {
    return put_on_wire(peer, *mac, mad);
  }
  if (awaiting_mac_.size() >= kMaxAwaitingMac)
    return device_.counters.add(Counter::kDropNoNeighbour);
  const auto position = awaiting_mac_.emplace(awaiting_mac_.end());
  *position = resolve(
      peer.local, peer.remote, kMacTimeout,
      [this, position, peer, message = mad::Message(mad)](std::optional<wire::MacAddress> mac) {
        awaiting_mac_.erase(position);
        if (!mac) return device_.counters.add(Counter::kDropNoNeighbour);
        put_on_wire(peer, *mac, message.bytes);
      });
}

void Qp1::put_on_wire(const mad::Peer& peer, const wire::MacAddress& mac, wire::Bytes mad) {
  const wire::RoceRoute route(
      device_.port.link_to(mac, broadcast_.service_level),
      {peer.local, peer.remote, device_.port.traffic_class_for(broadcast_.traffic_class)},
      wire::udp_port_for(wire::flow_label_for(mad::kQp1, peer.qp)));
  std::array<uint8_t, 2 * mad::kMadBytes> frame{};
  uint8_t* cursor = route.stamp(
      frame.data(), sizeof(wire::Bth) + sizeof(wire::Deth) + mad.size() + wire::kIcrcBytes);
  wire::put(cursor,
            wire::Bth{.opcode = wire::make_opcode(wire::Service::kUd, wire::Code::kSendOnly),
                      .flags = wire::Bth::kMigrated,
                      .pkey = wire::Be16(wire::kDefaultPkey),
                      .destination_qp = wire::Be24(value_of(peer.qp)),
                      .psn = wire::Be24(psn_.value())});
  wire::put(cursor, wire::Deth{wire::Be32(mad::kQp1Qkey), 0, wire::Be24(value_of(mad::kQp1))});
  wire::put_bytes(cursor, mad);
  cursor += wire::kIcrcBytes;
  wire::write_icrc({frame.data() + route.ip_offset(), cursor});
  psn_ += 1;
  device_.counters.add(Counter::kTxMads);
  device_.send({frame.data(), cursor});
}

}  // namespace urnic::dataplane
