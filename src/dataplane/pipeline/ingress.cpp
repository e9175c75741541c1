#include "dataplane/pipeline/ingress.h"

#include <rte_mbuf.h>

#include "dataplane/links/unfinished_frame.h"
#include "mad/message.h"
#include "wire/icrc.h"
#include "wire/run_headers.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;

/// A tag with VLAN 0 only carries a priority.
bool is_in_vlan(const wire::Headers& headers, std::optional<uint16_t> vlan) {
  return headers.vlan_count <= 1 &&
         (headers.vlan != nullptr ? headers.vlan->id() : 0) == vlan.value_or(0);
}

/// Reads the port even if the UDP length is wrong.
bool is_to_roce_port(const wire::Headers& headers) {
  wire::Bytes rest = headers.ip_payload;
  const auto* udp = wire::take<wire::UdpHeader>(rest);
  return headers.protocol == wire::kProtocolUdp && !headers.fragment && udp != nullptr &&
         udp->destination_port.get() == wire::kRocePort;
}

/// A frame beyond the MTU seems damaged because af_packet has cut it short. On a kernel interface
/// most of them are the kernel's own traffic, which it has joined from segments or fragments.
Counter counter_for_defect(const wire::Packet& packet, const config::DeviceSettings& settings) {
  if (packet.frame.size() <= settings.mtu + sizeof(wire::EthernetHeader) + sizeof(wire::VlanTag)) {
    return counter_for(packet.outer.defect);
  }
  const bool is_for_kernel = !settings.interface.empty() && !is_to_roce_port(packet.outer);
  return is_for_kernel ? Counter::kDropUnclaimed : Counter::kDropTooLong;
}

}  // namespace

Ingress::Ingress(LaneState& lane, Dispatcher& dispatcher)
    : lane_(lane), dispatcher_(dispatcher), queue_(lane.wiring.link.traits().queue_of(lane.lcore)) {
  arrivals_.reserve(size_t{4} * kBurst);
}

Ingress::~Ingress() {
  for (const Frame& frame : std::span(arrivals_).subspan(next_arrival_))
    rte_pktmbuf_free(frame.buffer);
}

bool Ingress::overlays_have_room() const {
  return std::ranges::all_of(lane_.overlays,
                             [](const auto& item) { return item.second->has_room_for_burst(); });
}

/// A sender in this daemon is paused while another lcore is too far behind. A real port is read
/// regardless, so that the frames for that lcore do not hold up those for the others.
[[gnu::flatten]] bool Ingress::receive() {
  const Link::Traits& link = lane_.wiring.link.traits();
  const bool is_backed_up = lane_.wiring.handovers.is_backed_up();
  is_paused_ = is_backed_up || !overlays_have_room();
  bool busy = !is_paused_ && take_local_frames();
  if (!arrivals_.empty() || !dispatcher_.is_idle()) busy |= steer_arrivals();
  if (queue_ == nullptr || (is_backed_up && link.is_lossless)) return busy;
  while (overlays_have_room()) {
    const unsigned received = take_from_link();
    if (received == 0) break;
    steer_arrivals();
    busy = true;
    if (!link.is_in_memory || received != kBurst) break;
  }
  return busy;
}

Time Ingress::next_deadline(Time now) const {
  constexpr Time kLongestPollInterval = std::chrono::milliseconds(1);
  if (is_paused_) return now + kFullQueueRetry;
  if (!lane_.looped.empty()) return now;
  if (queue_ == nullptr || !queue_->must_be_polled) return faults_.next_deadline();
  // The longer the link has been quiet, the less often it is worth a look.
  return std::min(faults_.next_deadline(),
                  now + std::min((now - lane_.last_traffic) / 8, kLongestPollInterval));
}

void Ingress::copy_lent_payloads() {
  for (const Frame& frame : std::span(arrivals_).subspan(next_arrival_)) {
    copy_lent_payload(frame.buffer);
  }
}

/// Those that fault rules have held back, and those that the device has sent to itself.
bool Ingress::take_local_frames() {
  if (faults_.holds_frames()) faults_.release_due(arrivals_);
  if (lane_.looped.empty()) return false;
  lane_.count(Counter::kLoopbackPackets, lane_.looped.size());
  for (rte_mbuf* buffer : lane_.looped.all()) {
    admit({.buffer = buffer, .is_local = true, .is_looped = true});
  }
  lane_.looped.forget(lane_.looped.size());
  return true;
}

unsigned Ingress::take_from_link() {
  std::array<rte_mbuf*, kBurst> buffers;
  Link& link = lane_.wiring.link;
  const std::span received(buffers.data(), link.receive(lane_.lcore, buffers));
  if (received.empty()) return 0;
  lane_.last_traffic = lane_.engine.now();
  const bool is_local = link.traits().is_lossless;
  if (!is_local) {
    for (rte_mbuf* buffer : received) source_of(buffer) = {};
  } else if (!lane_.wiring.settings.offloads) {
    for (rte_mbuf* buffer : received) finish_frame(buffer);
  }
  if (!lane_.is_switched_on) {
    for (rte_mbuf* buffer : received) lane_.drop({buffer}, false, Counter::kDropPortDown);
    return received.size();
  }
  const steering::FaultRules& faults = lane_.rules().faults();
  const bool has_faults = faults.watch(false);
  uint64_t bytes = 0;
  for (rte_mbuf* buffer : received) {
    bytes += buffer->pkt_len;
    if (destination_of(buffer).is_group()) lane_.count(Counter::kRxMulticast);
    // Some drivers chain buffers unasked, and all that follows reads only the first.
    if (buffer->nb_segs != 1) [[unlikely]] {
      lane_.drop({buffer}, false, Counter::kDropTooLong);
    } else if (has_faults) [[unlikely]] {
      admit_with_faults(faults, {.buffer = buffer, .is_local = is_local});
    } else {
      // In place, since a copy would have to wait for these small stores.
      Frame& frame = arrivals_.emplace_back();
      frame.buffer = buffer;
      frame.is_local = is_local;
    }
  }
  lane_.count(Counter::kRxPackets, received.size());
  lane_.count(Counter::kRxBytes, bytes);
  return received.size();
}

void Ingress::admit(const Frame& frame) {
  const steering::FaultRules& faults = lane_.rules().faults();
  if (faults.watch(false)) return admit_with_faults(faults, frame);
  arrivals_.push_back(frame);
}

/// Fault rules go by where a packet stands in the life of its QP, which only the QP's lcore knows.
void Ingress::admit_with_faults(const steering::FaultRules& rules, const Frame& frame) {
  const wire::Headers headers = wire::parse(bytes_in(frame.buffer)).outer;
  unsigned owner = lane_.lcore;
  if (headers.is_roce()) {
    owner =
        lane_.wiring.tables.qps.owner_of(value_of(headers.roce.destination_qp())).value_or(owner);
  }
  if (owner == lane_.lcore) return faults_.apply(rules, frame, arrivals_);
  lane_.hand_over(owner, frame, {}, SteeredBy::kNothingYet);
  rte_pktmbuf_free(frame.buffer);
}

/// False if there were none, and no frame from another lcore either.
[[gnu::flatten]] bool Ingress::steer_arrivals() {
  while (next_arrival_ != arrivals_.size()) {
    if (!lane_.captures.empty()) {
      steer_and_capture();
      continue;
    }
    if (lane_.rules().has_rules()) {
      steer_by_rules(Dispatcher::kMaxParsed);
    } else {
      steer_runs();
    }
    dispatcher_.deliver();
  }
  arrivals_.clear();
  next_arrival_ = 0;
  return dispatcher_.finish();
}

/// With no rule to look at other fields, a frame that has the same headers as the one before it
/// goes the same way.
void Ingress::steer_runs() {
  const Frame* next = &arrivals_[next_arrival_];
  const Frame* const end = arrivals_.data() + arrivals_.size();
  wire::Packet* packet = dispatcher_.room_for_packets();
  for (size_t runs = 0; runs != Dispatcher::kMaxParsed && next != end; ++runs, ++packet) {
    const Frame& first = *next++;
    // In place, since a copy would have to wait for the parser's small stores.
    new (packet) wire::Packet(wire::parse(bytes_in(first.buffer)));
    dispatcher_.keep(first.buffer);
    if (const auto drop = offer_to_device({first, *packet}, 0)) lane_.count(*drop);
    if (next == end || !dispatcher_.can_extend_run(*packet)) continue;

    const Frame* const last =
        &first + std::min<size_t>(end - &first, transport::PacketRun::kMaxPackets);
    const wire::RunHeaders headers(*packet);
    for (; next != last && headers.match(bytes_in(next->buffer)); ++next) {
      dispatcher_.keep(next->buffer);
    }
    dispatcher_.extend_run(next - &first - 1);
  }
  next_arrival_ = next - arrivals_.data();
}

void Ingress::steer_by_rules(size_t most) {
  const std::span<const Frame> frames(&arrivals_[next_arrival_],
                                      std::min(most, arrivals_.size() - next_arrival_));
  next_arrival_ += frames.size();
  wire::Packet* const packets = dispatcher_.room_for_packets();
  for (size_t i = 0; i < frames.size(); ++i) {
    new (&packets[i]) wire::Packet(wire::parse(bytes_in(frames[i].buffer)));
    dispatcher_.keep(frames[i].buffer);
  }
  steering::RuleReader rules = lane_.rules();
  rules.steer_burst({packets, frames.size()},
                    [&](const wire::Packet& packet, const steering::Verdict& verdict) {
                      follow_verdict(rules, {frames[&packet - packets], packet}, verdict);
                    });
}

/// A capture notes what became of each frame, so it takes them one at a time.
void Ingress::steer_and_capture() {
  const Frame frame = arrivals_[next_arrival_];
  const wire::Packet& packet = *dispatcher_.room_for_packets();
  const Time arrived_at = lane_.wiring.link.read_clock();
  finish_frame(frame.buffer);
  lane_.engine.counters().last_drop.reset();
  steer_by_rules(1);
  dispatcher_.deliver();
  lane_.captures.record(packet,
                        {.time = arrived_at,
                         .impairments = frame.impairments,
                         .drop = lane_.engine.counters().last_drop},
                        frame.is_local);
}

void Ingress::follow_verdict(steering::RuleReader& rules, Arrival arrival,
                             const steering::Verdict& verdict) {
  dispatcher_.add_deliveries(arrival.frame, &arrival.packet, verdict);
  if (verdict.claimed) return;
  const std::optional<Counter> drop = offer_to_device(arrival, verdict.transport_tag);
  if (!drop) return;
  const steering::Verdict& last_resort = rules.steer_unclaimed(arrival.packet);
  dispatcher_.add_deliveries(arrival.frame, &arrival.packet, last_resort);
  if (!last_resort.claimed) lane_.count(*drop);
}

std::optional<Counter> Ingress::offer_to_device(Arrival arrival, uint32_t flow_tag) {
  const config::DeviceSettings& settings = lane_.wiring.settings;
  const wire::Packet& packet = arrival.packet;
  const wire::Headers& headers = packet.outer;
  if (headers.ethernet == nullptr) return Counter::kDropTruncated;
  const wire::MacAddress& destination = headers.ethernet->destination;
  if (destination != settings.mac && !destination.is_group()) return Counter::kDropOtherMac;
  if (!is_in_vlan(headers, settings.vlan)) return Counter::kDropOtherVlan;
  if (headers.defect != wire::Defect::kNone) return counter_for_defect(packet, settings);
  return headers.is_roce() ? offer_to_transport(arrival, flow_tag) : offer_to_host(packet);
}

std::optional<Counter> Ingress::offer_to_transport(Arrival arrival, uint32_t flow_tag) {
  const wire::Headers& headers = arrival.packet.outer;
  const wire::Qpn number = headers.roce.destination_qp();
  const auto add_for = [&](wire::Qpn qp, SteeredBy steered_by) {
    return dispatcher_.add(arrival.frame, &arrival.packet, {qp, flow_tag}, steered_by);
  };
  if (number == wire::kMulticastQpn) {
    const auto group = lane_.groups.find(headers.destination().bytes);
    if (group == lane_.groups.end()) return Counter::kDropOtherAddress;
    for (const wire::Qpn member : group->second) add_for(member, SteeredBy::kGroup);
    return std::nullopt;
  }
  if (!lane_.engine.port().has_address(headers.destination())) return Counter::kDropOtherAddress;
  if (add_for(number, SteeredBy::kQpNumber)) [[likely]]
    return std::nullopt;
  finish_frame(arrival.frame.buffer);
  if (!wire::icrc_is_valid(headers.roce.datagram)) return Counter::kDropBadIcrc;
  take_without_qp(arrival.packet);
  return std::nullopt;
}

/// Takes a sound RoCE packet whose number is no program's queue pair.
void Ingress::take_without_qp(const wire::Packet& packet) {
  const wire::RocePacket& roce = packet.outer.roce;
  lane_.count(Counter::kRxRocePackets);
  if (roce.destination_qp() != mad::kQp1) return lane_.count(Counter::kDropUnknownQp);
  if (const std::optional<Counter> defect = mad_defect(roce)) return lane_.count(*defect);
  lane_.count(Counter::kRxMads);
  send_to_control({.kind = HostPacket::kMad}, packet);
}

std::optional<Counter> Ingress::offer_to_host(const wire::Packet& packet) {
  const wire::Headers& headers = packet.outer;
  const transport::Port& port = lane_.engine.port();
  if (packet.vxlan != nullptr && packet.inner.ethernet != nullptr &&
      port.has_address(headers.destination())) {
    if (const auto found = lane_.overlays.find(packet.vxlan->vni.get());
        found != lane_.overlays.end()) {
      if (!found->second->accept(packet)) lane_.count(Counter::kDropRxOverflow);
      return std::nullopt;
    }
  }
  const HostPacket kind = classify_for_host(headers, lane_.answered_addresses, port.ethernet_mtu);
  const bool has_tap = !lane_.wiring.settings.tap.empty();
  if (kind == HostPacket::kBadChecksum) {
    lane_.count(Counter::kDropBadChecksum);
    if (has_tap) send_to_control({.is_for_tap = true}, packet);
  } else if (kind != HostPacket::kOther || has_tap) {
    send_to_control({.kind = kind, .is_for_tap = has_tap}, packet);
  } else {
    return Counter::kDropUnclaimed;
  }
  return std::nullopt;
}

void Ingress::send_to_control(HostNote note, const wire::Packet& packet) {
  note.device = lane_.wiring.device;
  if (!lane_.wiring.to_control.push(note, packet.frame)) lane_.count(Counter::kDropRxOverflow);
}

}  // namespace urnic::dataplane
