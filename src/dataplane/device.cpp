// A device's set-up, its state and its turn in the loop.

#include "dataplane/device.h"

#include <rte_mbuf.h>
#include <spdlog/spdlog.h>

#include <random>

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;

constexpr transport::Time kStallRetry = 50us;
constexpr transport::Time kLongestPollInterval = 1ms;
constexpr transport::Time kLinkCheckInterval = 100ms;

transport::Engine::Setup engine_setup(const config::DeviceSettings& settings) {
  std::random_device random;
  transport::Engine::Setup setup{.port = {.mac = settings.mac,
                                          .vlan = settings.vlan,
                                          .ethernet_mtu = settings.mtu,
                                          .gids = {wire::IpAddress::link_local(settings.mac)},
                                          .default_dscp = settings.dscp,
                                          .default_priority = settings.priority},
                                 .key_seed = random()};
  setup.congestion = settings.congestion;
  // Peers on a real network may outlive this daemon, and still send to its old QP numbers.
  if (!settings.is_on_switch()) setup.first_qp_number = random() & wire::kMask24;
  return setup;
}

std::vector<std::unique_ptr<Lane>> make_lanes(const config::DeviceSettings& settings,
                                              const Mempool& pool, Lcores& lcores) {
  std::vector<std::unique_ptr<Lane>> lanes;
  for (unsigned index = 0; index < lcores.size(); ++index) {
    auto engine = index == 0 ? std::make_unique<transport::Engine>(engine_setup(settings))
                             : lanes.front()->engine().make_sibling();
    lanes.push_back(std::make_unique<Lane>(std::move(engine), pool, lcores, index));
  }
  return lanes;
}

}  // namespace

Device::Device(config::DeviceSettings settings, std::unique_ptr<Link> link, Mempool& pool,
               Lcores& lcores)
    : settings_(std::move(settings)),
      link_(std::move(link)),
      pool_(pool),
      lcores_(lcores),
      lanes_(make_lanes(settings_, pool, lcores)),
      engine_(lanes_.front()->engine()),
      host_(engine_, settings_, [this](wire::Bytes frame) { send_frame({frame}); }),
      management_(
          settings_, engine_, host_, [this](wire::Bytes frame) { send_frame({frame}); },
          [this] { return counters(); }),
      link_timer_(management_.clock()),
      was_up_(link_->is_up()) {
  for (auto* frames : {&outgoing_, &looped_, &replaying_, &admitted_}) frames->reserve(kBuffers);
  parsed_.reserve(kBuffers);
  flows_.faults().set_salt(std::hash<std::string>()(settings_.name));
  for (const int fd : link_->traits().wake_fds) lcores[0].wake_on(fd);
  if (!settings_.tap.empty()) lcores[0].wake_on(tap_.emplace(settings_).fd());
  if (!link_->traits().is_lossless) link_timer_.start({}, [this] { maintain_link(); });
}

Device::~Device() {
  rte_pktmbuf_free_bulk(outgoing_.data(), outgoing_.size());
  rte_pktmbuf_free_bulk(looped_.data(), looped_.size());
}

transport::Counters Device::counters() {
  count(transport::Counter::kDropRxOverflow, link_->take_missed());
  const Lcores::Pause pause(lcores_);
  transport::Counters sums;
  for (const auto& lane : lanes_) {
    std::ranges::transform(sums.values, lane->engine().counters().values, sums.values.begin(),
                           std::plus());
  }
  sums.add(transport::Counter::kIcrcErrors, sums[transport::Counter::kDropBadIcrc]);
  return sums;
}

void Device::maintain_link() {
  is_up();
  link_->maintain(engine_.now());
  link_timer_.start(kLinkCheckInterval, [this] { maintain_link(); });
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
  is_up();
}

void Device::raise(ibv_event_type type) const {
  for (const auto& listener : listeners_) listener->post({0, type});
}

void Device::reconfigure(const config::DeviceSettings& current) {
  // The buffers were sized for the first MTU.
  engine_.port().ethernet_mtu = std::clamp(current.mtu, config::kMinEthernetMtu, settings_.mtu);
  if (host_.configure(current)) raise(IBV_EVENT_GID_CHANGE);
  is_up();
}

bool Device::poll(Time now) {
  engine_.set_time(now);
  const bool had_timers = management_.clock().advance(now);
  // Receiving comes first, so that an ACK which has been waiting beats its timer.
  const bool received = receive();
  engine_.handle_timeouts();
  const bool sent = transmit();
  record_casualties();
  captures_.publish();
  return sent || received || had_timers;
}

Device::Time Device::next_deadline() const {
  const Time now = engine_.now();
  if (std::ranges::any_of(other_lanes(), &Lane::has_casualties)) return now;
  Time deadline = std::min(engine_.next_deadline(), management_.clock().next_deadline());
  // While there is no room for these frames, their deadlines would only keep the lcore spinning.
  if (outgoing_.empty() && !is_backed_up_) {
    deadline = std::min({deadline, held_sent_.next_deadline(), held_received_.next_deadline()});
    if (tap_) deadline = std::min(deadline, tap_->next_deadline());
  }
  if (!outgoing_.empty() || engine_.has_work() || is_backed_up_) {
    deadline = std::min(deadline, now + kStallRetry);
  } else if (std::ranges::any_of(other_lanes(), &Lane::has_built)) {
    return now;
  }
  if (!link().must_be_polled) return deadline;
  // The longer the link has been quiet, the less often it is worth a look.
  return std::min(deadline, now + std::min((now - last_traffic_) / 8, kLongestPollInterval));
}

void Device::wind_clocks(Time now) {
  for (const auto& lane : other_lanes())
    lane->engine().set_time(std::max(now, lane->engine().now()));
}

}  // namespace urnic::dataplane
