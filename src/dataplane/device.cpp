#include "dataplane/device.h"

#include <spdlog/spdlog.h>
#include <sys/random.h>

#include <cstring>

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;
using transport::Counter;

constexpr Time kMaintenanceInterval = 100ms;
constexpr Time kBacklogRetry = 100us;

uint32_t secret_word() {
  uint32_t word = 0;
  abi::checked(TEMP_FAILURE_RETRY(::getrandom(&word, sizeof(word), 0)), "cannot draw a random key");
  return word;
}

transport::DeviceTables::Setup tables_for(const config::DeviceSettings& settings, unsigned lcores) {
  transport::DeviceTables::Setup setup{.engines = lcores, .random_key = secret_word};
  // Peers on a real network may outlive this daemon, and still send to its old QP numbers.
  if (!settings.is_on_switch()) setup.first_qp_number = secret_word();
  return setup;
}

transport::Port port_for(const config::DeviceSettings& settings) {
  return {.mac = settings.mac,
          .vlan = settings.vlan,
          .ethernet_mtu = settings.mtu,
          .gids = {wire::IpAddress::link_local(settings.mac)},
          .default_dscp = settings.dscp,
          .default_priority = settings.priority};
}

}  // namespace

Device::Device(config::DeviceSettings settings, uint8_t index, std::unique_ptr<Link> link,
               Mempool& pool, Threads& threads)
    : settings_(std::move(settings)),
      link_(std::move(link)),
      pool_(pool),
      threads_(threads),
      tables_(tables_for(settings_, lcores().size())),
      flows_({.readers = lcores().size(),
              .wait_for_readers = [this] { lcores().rcu().wait_for_readers(); },
              .fault_salt = std::hash<std::string>()(settings_.name)}),
      outbox_(threads.control, lcores()[link_users(index, lcores().size()).first]),
      host_side_{.port = port_for(settings_),
                 .clock = threads.control.clock(),
                 .send =
                     [this](wire::Bytes frame) {
                       if (!outbox_.send(frame)) count(Counter::kDropTxOverflow);
                     }},
      host_(host_side_, settings_),
      groups_(host_side_, std::bind_front(&Device::publish_group, this)),
      qp1_(settings_, host_side_, host_, groups_, [this] { return counters(); }),
      maintenance_(threads.control.clock()),
      was_up_(link_->is_up()) {
  for (unsigned lcore = 0; lcore < lcores().size(); ++lcore) {
    const bool sends_host_frames = lcore == link_users(index, lcores().size()).first;
    lanes_.push_back(std::make_unique<Lane>(
        LaneState::Wiring{settings_, index, lcores()[lcore], *link_, pool, flows_, tables_,
                          threads.handovers.end(lcore), threads.inboxes[lcore],
                          sends_host_frames ? &outbox_.ring() : nullptr},
        port()));
  }
  link_->steer_by(tables_);
  publish_addresses();
  if (!settings_.tap.empty()) tap_.emplace(settings_);
  if (!link_->traits().is_lossless) maintenance_.start({}, [this] { maintain(); });
}

std::unique_ptr<Link> Device::add_overlay(const config::Overlay& overlay,
                                          const Mempool& overlay_pool) {
  overlays_.try_emplace(overlay.vni, overlay.remotes, host_);
  maintenance_.start({}, [this] { maintain(); });
  std::vector<OverlayQueue*> queues;
  for (const auto& lane : lanes_) queues.push_back(&lane->add_overlay(overlay.vni, overlay_pool));
  return std::make_unique<OverlayLink>(std::move(queues), *link_, settings_.interface,
                                       [this] { return is_up(); });
}

void Device::update_lanes(const std::function<void(LaneState&)>& update) {
  lcores().call_each([&](unsigned lcore) { update(lane(lcore).state()); });
}

void Device::publish_addresses() {
  const std::vector<wire::IpAddress> answered = host_.answered_addresses();
  update_lanes([&](LaneState& lane) {
    lane.engine.port() = port();
    lane.answered_addresses = answered;
  });
}

void Device::publish_group(const wire::IpAddress& address, const Groups::Group* group) {
  if (group == nullptr)
    return update_lanes([&](LaneState& lane) { lane.groups.erase(address.bytes); });
  std::vector<wire::Qpn> members;
  for (const auto& [number, attachments] : group->qps) members.push_back(number);
  update_lanes([&](LaneState& lane) { lane.groups[address.bytes] = members; });
}

void Device::publish_overlays(Time now) {
  for (auto& segment : overlays_) {
    const OverlayTable* table = segment.second.refresh(now);
    if (table == nullptr) continue;
    update_lanes([&](LaneState& lane) { lane.overlays.at(segment.first)->set_table(*table); });
  }
}

const transport::QueuePair* Device::find_qp(wire::Qpn number) const {
  const std::optional<uint8_t> owner = tables_.qps.owner_of(value_of(number));
  return owner ? tables_.qps.find(value_of(number), *owner) : nullptr;
}

bool Device::call_with_qp(wire::Qpn number,
                          const std::function<void(transport::QueuePair&)>& function) {
  const std::optional<uint8_t> owner = tables_.qps.owner_of(value_of(number));
  if (!owner) return false;
  lcores()[*owner].call([&] { function(*lane(*owner).engine().find_qp(number)); });
  return true;
}

std::vector<transport::Counters> Device::lcore_counters() {
  // A program may have seen a completion of the pass, and expects the counters to agree with it.
  lcores().rcu().wait_for_readers();
  std::vector<transport::Counters> copies(lanes_.size());
  for (size_t lcore = 0; lcore < lanes_.size(); ++lcore) {
    transport::Counters& copy = copies[lcore];
    lanes_[lcore]->engine().counters().add_to(copy);
    copy.add(Counter::kIcrcErrors, copy[Counter::kDropBadIcrc]);
  }
  return copies;
}

transport::Counters Device::total_of(std::vector<transport::Counters> of_lcores) {
  host_side_.counters.add(Counter::kDropRxOverflow, link_->take_missed());
  transport::Counters total = host_side_.counters;
  for (transport::Counters& counters : of_lcores) counters.add_to(total);
  return total;
}

void Device::maintain() {
  is_up();
  overlays_may_have_changed_ = true;
  threads_.control.wake();
  maintenance_.start(kMaintenanceInterval, [this] { maintain(); });
}

bool Device::is_up() {
  const bool up = is_switched_on_ && link_->is_up();
  if (std::exchange(was_up_, up) != up) {
    spdlog::info("{}: the link is {}", settings_.name, up ? "up" : "down");
    raise(up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  }
  return up;
}

void Device::switch_port(bool on) {
  is_switched_on_ = on;
  update_lanes([on](LaneState& lane) { lane.is_switched_on = on; });
  is_up();
}

void Device::raise(ibv_event_type type) const {
  for (const auto& listener : listeners_) listener->post({0, type});
}

void Device::reconfigure(const config::DeviceSettings& current) {
  // The buffers were sized for the first MTU.
  host_side_.port.ethernet_mtu = std::clamp(current.mtu, config::kMinEthernetMtu, settings_.mtu);
  const bool has_new_gids = host_.configure(current);
  publish_addresses();
  publish_overlays(host_side_.clock.now());
  if (has_new_gids) raise(IBV_EVENT_GID_CHANGE);
  is_up();
}

void Device::attach_capture(Recorder& recorder, uint8_t interface) {
  ++capture_count_;
  update_lanes([&](LaneState& lane) { lane.captures.attach(recorder, interface); });
}

uint64_t Device::detach_capture(Recorder& recorder) {
  --capture_count_;
  uint64_t missed = 0;
  update_lanes([&](LaneState& lane) { missed += lane.captures.detach(recorder); });
  return missed;
}

void Device::handle_from_lcore(const HostNote& note, wire::Bytes bytes) {
  if (note.vni) {
    StationReport report{};
    std::memcpy(&report, bytes.data(), sizeof(report));
    overlays_.at(*note.vni).handle_report(report, host_side_.clock.now());
    overlays_may_have_changed_ = true;
    return;
  }
  const wire::Headers headers = wire::parse(bytes).outer;
  overlays_may_have_changed_ |=
      note.kind == HostPacket::kArp || note.kind == HostPacket::kDiscovery;
  switch (note.kind) {
    case HostPacket::kArp: host_.handle_arp(headers); break;
    case HostPacket::kDiscovery: host_.handle_discovery(headers); break;
    case HostPacket::kEchoRequest: host_.answer_echo(headers); break;
    case HostPacket::kGroupQuery: groups_.handle_query(headers); break;
    case HostPacket::kMad: qp1_.handle(headers); break;
    default: break;
  }
  if (note.is_for_tap && !tap_->write(headers) && note.kind == HostPacket::kOther) {
    count(Counter::kDropUnclaimed);
  }
}

void Device::send_from_tap() {
  std::vector<uint8_t> frame;
  for (unsigned count = 0; count < kBurst && !outbox_.has_backlog(); ++count) {
    std::optional<wire::Bytes> rest = tap_->read();
    if (!rest) return;
    const auto& ethernet = *wire::take<wire::EthernetHeader>(*rest);
    wire::LinkRoute route = port().link_to(ethernet.destination);
    route.source = ethernet.source;
    frame.resize(sizeof(ethernet) + sizeof(wire::VlanTag) + rest->size());
    uint8_t* cursor = frame.data();
    wire::put_ethernet(cursor, route, ethernet.ether_type.get());
    wire::put_bytes(cursor, *rest);
    host_side_.send({frame.data(), cursor});
  }
}

Time Device::finish_round(Time now, std::vector<pollfd>& watched) {
  if (std::exchange(overlays_may_have_changed_, false)) publish_overlays(now);
  outbox_.send_backlog();
  if (tap_) send_from_tap();
  if (outbox_.has_backlog()) return now + kBacklogRetry;
  if (tap_ && !tap_->is_gone()) watched.push_back({tap_->fd(), POLLIN});
  return transport::kNever;
}

Time run_control_round(Threads& threads, std::span<const std::unique_ptr<Device>> devices, Time now,
                       std::vector<pollfd>& watched) {
  // More than an inbox holds of management datagrams, yet a bound, so that a flood leaves the lock
  // free for commands.
  constexpr unsigned kMostFromOneLcore = 4096;
  Time deadline = transport::kNever;
  for (HostInbox& inbox : threads.inboxes) {
    FrameRing<HostNote>& ring = inbox.ring();
    for (unsigned count = 0; count < kMostFromOneLcore && ring.front() != nullptr; ++count) {
      devices[ring.front()->note.device]->handle_from_lcore(ring.front()->note,
                                                            ring.front()->frame());
      ring.pop();
    }
    if (ring.front() != nullptr) deadline = now;
  }
  for (const auto& device : devices)
    deadline = std::min(deadline, device->finish_round(now, watched));
  return deadline;
}

}  // namespace urnic::dataplane
