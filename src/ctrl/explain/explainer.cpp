#include "ctrl/explain/explainer.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "ctrl/explain/fabric_trouble.h"
#include "transport/queue_pair.h"

namespace urnic::ctrl {
namespace {

using dataplane::Device;

/// A search for a QP by its peer takes the time of each lcore, so larger devices are left out.
constexpr size_t kMaxQpsToSearch = 1024;
/// Between collections that no program is waiting for, since each calls on every lcore.
constexpr std::chrono::milliseconds kRestBetweenCollections{10};

Surroundings::Port state_of_port(Device& device) {
  return {device.settings().name, device.is_up(), device.is_switched_on()};
}

/// The same address can mean different hosts in different VLANs or overlays.
bool share_a_network(const Device& one, const Device& other) {
  const auto network = [](const config::DeviceSettings& settings) {
    return std::pair(settings.vlan,
                     settings.overlay ? std::optional(settings.overlay->vni) : std::nullopt);
  };
  return network(one.settings()) == network(other.settings());
}

bool names_as_peer(const transport::QpSketch& one, const transport::QpSketch& other) {
  return one.state >= IBV_QPS_RTR && one.peer_number == other.number &&
         one.peer_address == other.address;
}

/// Whether a request went unanswered only because the other end had closed the connection first.
bool met_closed_peer(const transport::Incident& incident, const Surroundings& around) {
  if (incident.fault != transport::Fault::kRetriesExhausted || around.peer_incident) return false;
  if (!around.own_port.is_up || !around.peer_port || !around.peer_port->is_up) return false;
  return around.peer_was_destroyed || (around.peer && around.peer->state == IBV_QPS_ERR &&
                                       names_as_peer(*around.peer, incident.qp));
}

}  // namespace

Explainer::Explainer(dataplane::Dataplane& dataplane, const config::Config& config)
    : dataplane_(dataplane),
      journal_(config.logged_explanations),
      wake_(abi::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")) {
  for (const auto& device : dataplane_.devices()) {
    sockets_[device.get()] =
        config.access.operators_see_all ? config.socket : config.socket_of(device->settings().name);
  }
  watch_incidents([this] {
    if (!has_incidents_.exchange(true)) ::eventfd_write(wake_.get(), 1);
  });
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

Explainer::~Explainer() {
  thread_.request_stop();
  ::eventfd_write(wake_.get(), 1);
  thread_.join();
  watch_incidents({});
  journal_.log_counts();
}

void Explainer::watch_incidents(const std::function<void()>& alert) {
  dataplane_.control().call([&] {
    dataplane_.lcores().call_each([&](unsigned lcore) {
      for (const auto& device : dataplane_.devices())
        device->lane(lcore).engine().watch_incidents(alert);
    });
  });
}

void Explainer::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    collect();
    const Journal::Clock::time_point now = Journal::Clock::now();
    const std::optional<Journal::Clock::time_point> next = journal_.log_overdue(now);
    std::this_thread::sleep_for(kRestBetweenCollections);
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next.value_or(now) - now);
    pollfd watched{wake_.get(), POLLIN};
    ::poll(&watched, 1, next ? static_cast<int>(wait.count()) : -1);
    eventfd_t unused = 0;
    ::eventfd_read(wake_.get(), &unused);
  }
}

void Explainer::dismiss(const Journal::Reader& reader) {
  collect();
  journal_.log_overdue(Journal::Clock::now(), reader.context);
}

void Explainer::collect() {
  const std::scoped_lock lock(collecting_);
  if (!has_incidents_) return;
  std::map<std::string, uint64_t> lost;
  std::vector<Case> cases = dataplane_.control().call([&] { return take_cases(lost); });
  // A refusal comes before the NAK that it causes, whichever device was asked first.
  std::stable_partition(cases.begin(), cases.end(), [](const Case& item) {
    return !info_of(item.incident.fault).involves_peer;
  });
  for (Case& item : cases) {
    find_peer_incident(item);
    if (!item.incident.is_drop) recent_.emplace_front(item.device, item.incident);
    if (recent_.size() > Journal::kCapacity) recent_.pop_back();
    // The copies of a program that was killed fail through no mistake of its own.
    if (!item.incident.evidence.program_has_ended) file(item);
  }
  for (const auto& [device, count] : lost) {
    journal_.add({.kind = Journal::Kind::kNotice,
                  .device = device,
                  .text = fmt::format("{} more failures came too fast to explain", count)});
  }
}

std::vector<Explainer::Case> Explainer::take_cases(std::map<std::string, uint64_t>& lost) {
  std::vector<Case> cases;
  // The cause of an incident may have come to an lcore just after it was asked, so one more round
  // follows any in which an incident has come up.
  constexpr unsigned kMostRounds = 3;
  for (unsigned round = 0; round < kMostRounds && has_incidents_.exchange(false); ++round) {
    dataplane_.lcores().call_each([&](unsigned lcore) {
      for (const auto& device : dataplane_.devices()) {
        std::vector<transport::Incident> incidents;
        if (const uint64_t count = device->lane(lcore).engine().take_incidents(incidents)) {
          lost[device->settings().name] += count;
        }
        for (const transport::Incident& incident : incidents)
          cases.push_back({device.get(), incident});
      }
    });
  }
  for (Case& item : cases) {
    if (info_of(item.incident.fault).involves_peer) look_around(item);
  }
  if (dataplane::FabricControl* model = dataplane_.fabric()) look_at_fabric(*model, cases);
  return cases;
}

void Explainer::look_at_fabric(dataplane::FabricControl& model, std::vector<Case>& cases) {
  std::optional<FabricTrouble> trouble;
  for (Case& item : cases) {
    if (item.incident.fault != transport::Fault::kRetriesExhausted || item.peer_device == nullptr)
      continue;
    if (!trouble) trouble.emplace(model.layout(), model.status());
    item.around.fabric_trouble =
        trouble->between(item.device->settings().name, item.peer_device->settings().name);
  }
}

void Explainer::look_around(Case& item) const {
  const transport::QpSketch& qp = item.incident.qp;
  Surroundings& around = item.around;
  around.own_port = state_of_port(*item.device);
  for (const auto& device : dataplane_.devices()) {
    if (!share_a_network(*device, *item.device)) continue;
    if (!device->port().has_address(qp.peer_address)) continue;
    item.peer_device = device.get();
    around.peer_port = state_of_port(*device);
    around.peer_is_foreign = sockets_.at(device.get()) != sockets_.at(item.device);
    const auto sketch = [&](const transport::QueuePair& peer) { around.peer = peer.sketch(); };
    if (!device->call_with_qp(qp.peer_number, sketch)) {
      around.peer_was_destroyed =
          std::ranges::any_of(device->tables().departed, [&](const transport::QpSketch& gone) {
            return gone.number == qp.peer_number && names_as_peer(gone, qp);
          });
    }
    break;
  }
  if (item.incident.fault != transport::Fault::kRetriesExhausted) return;
  if (around.peer && names_as_peer(*around.peer, qp)) return;
  for (const auto& device : dataplane_.devices()) {
    const auto& qps = device->tables().qps;
    if (qps.size() > kMaxQpsToSearch || sockets_.at(device.get()) != sockets_.at(item.device))
      continue;
    const auto consider = [&](const transport::QueuePair& candidate) {
      const transport::QpSketch sketch = candidate.sketch();
      if (sketch.state != IBV_QPS_ERR && names_as_peer(sketch, qp)) {
        around.other_peer = {device->settings().name, sketch};
      }
    };
    dataplane_.lcores().call_each([&](unsigned lcore) { qps.for_each(lcore, consider); });
  }
}

void Explainer::find_peer_incident(Case& item) const {
  const transport::QpSketch& qp = item.incident.qp;
  const std::optional<transport::QpSketch>& peer = item.around.peer;
  if (item.peer_device == nullptr) return;
  // A peer that has sent a NAK may since have been reset or destroyed.
  const bool sent_nak = info_of(item.incident.fault).is_peers_nak;
  for (const auto& [device, theirs] : recent_) {
    if (device != item.peer_device || theirs.qp.number != qp.peer_number) continue;
    if (sent_nak ? info_of(theirs.fault).nak && names_as_peer(theirs.qp, qp)
                 : peer && peer->incarnation == theirs.qp.incarnation) {
      item.around.peer_incident = theirs;
      return;
    }
  }
}

void Explainer::file(const Case& item) {
  const transport::Incident& incident = item.incident;
  const bool may_know_all = incident.qp.recipient.is_operator;
  journal_.add({.kind = incident.is_drop ? Journal::Kind::kDrop : Journal::Kind::kError,
                .device = item.device->settings().name,
                .recipient = incident.qp.recipient,
                .qp = incident.qp.number,
                .text = explain(incident, item.around, Reader::kOperator),
                .own_text = may_know_all ? "" : explain(incident, item.around, Reader::kOwner),
                .is_minor = met_closed_peer(incident, item.around)});
}

}  // namespace urnic::ctrl
