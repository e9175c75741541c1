#include "dataplane/fabric/fabric_task.h"

#include <algorithm>

namespace urnic::dataplane {
namespace {

/// How long fabric time stands still for a program whose held memory has many frames waiting.
constexpr Time kLongestWaitForMemory = std::chrono::seconds(1);

std::vector<wire::MacAddress> macs_of_nics(const config::Settings& settings) {
  std::vector<wire::MacAddress> macs;
  for (const fabric::Nic& nic : settings.fabric.value().nics()) {
    macs.push_back(
        std::ranges::find(settings.devices, nic.name, &config::DeviceSettings::name)->mac);
  }
  return macs;
}

}  // namespace

FabricTask::FabricTask(const config::Settings& settings, Lcore& lcore)
    : lcore_(lcore),
      network_(settings.fabric.value(), macs_of_nics(settings), &captures_),
      nics_(layout().nics().size()) {}

std::unique_ptr<Link> FabricTask::open_link(const std::string& device, const Mempool& pool) {
  const fabric::NodeId id = layout().find_node(device).value();
  auto link = std::make_unique<NicLink>(network_, id, clock_, pool);
  nics_[id].link = link.get();
  return link;
}

void FabricTask::connect(Device& device) {
  const config::DeviceSettings& settings = device.settings();
  Nic& nic = nics_
      [layout().find_node(settings.overlay ? settings.overlay->underlay : settings.name).value()];
  if (!settings.overlay) nic.device = &device;
  nic.lanes.insert(nic.lanes.begin(), &device.lane(lcore_.index()));
  lanes_.push_back(nic.lanes.front());
}

bool FabricTask::poll(Time wall) {
  bool busy = !waits_for_memory(wall) && run_events(wall);
  // For doorbells, calls and the control thread's frames.
  for (fabric::NodeId id = 0; id < nics_.size(); ++id) busy |= serve(id);
  clock_.note_progress(wall, network_.now(), network_.next_event());
  return busy;
}

/// A lossless fabric must not lose frames only because a program lacks the CPU to finish moving its
/// pages. To wait at every hold would make a large job crawl, since one of its ranks nearly always
/// has one.
bool FabricTask::waits_for_memory(Time wall) {
  const bool is_held =
      std::ranges::any_of(lanes_, [](Lane* lane) { return lane->engine().holds().is_half_full; });
  held_since_ = is_held ? std::min(held_since_, wall) : transport::kNever;
  return is_held && wall - held_since_ < kLongestWaitForMemory;
}

/// Their number is bounded, so that doorbells and calls do not wait long.
bool FabricTask::run_events(Time wall) {
  constexpr unsigned kMostServedInPass = 128;
  for (unsigned served = 0; served < kMostServedInPass; ++served) {
    const std::optional<fabric::NodeId> id = network_.run_until(clock_.model_time_due(wall));
    if (!id) return served != 0;
    serve(*id);
  }
  return true;
}

bool FabricTask::serve(fabric::NodeId id) {
  // For a NIC whose frames took no time on its link, as when it sends to itself.
  constexpr Time kTimeOffTheLink = std::chrono::microseconds(1);
  const Nic& nic = nics_[id];
  nic.link->collect_arrivals();
  bool busy = poll_lanes(id);
  // For the frames that the NIC has just given its overlays.
  if (nic.lanes.size() > 1) busy |= poll_lanes(id);
  note_backlog(id);

  const Time link_free_at = network_.link_free_at(id);
  const Time next_turn =
      link_free_at > network_.now() ? link_free_at : network_.now() + kTimeOffTheLink;
  Time next = transport::kNever;
  for (Lane* lane : nic.lanes) {
    next = std::min({next, clock_.to_model_time(lane->next_deadline(nic_time())),
                     lane->engine().has_work() ? next_turn : transport::kNever});
  }
  network_.wake_nic_at(id, next);
  return busy;
}

/// They all go by the backlog as it was before any of them, so each gets a turn when there is none.
bool FabricTask::poll_lanes(fabric::NodeId id) {
  note_backlog(id);
  bool busy = false;
  for (Lane* lane : nics_[id].lanes) busy |= lane->poll(nic_time());
  return busy;
}

/// An overlay's engine does not know the priority that its frames have once they are wrapped.
void FabricTask::note_backlog(fabric::NodeId id) {
  const wire::PrioritySet backlogged = network_.backlogged(id);
  for (Lane* lane : nics_[id].lanes) {
    const bool is_overlay = lane != nics_[id].lanes.back();
    lane->engine().scheduler().set_backlogged(is_overlay && backlogged != 0 ? wire::kAllPriorities
                                                                            : backlogged);
  }
}

Time FabricTask::next_deadline(Time wall) const {
  const bool stands_still =
      held_since_ != transport::kNever && wall - held_since_ < kLongestWaitForMemory;
  Time next = stands_still ? held_since_ + kLongestWaitForMemory
                           : clock_.to_wall_time(clock_.to_nic_time(network_.next_event()));
  // The control thread may have left a frame since the pass.
  for (const Lane* lane : lanes_) {
    if (lane->next_deadline(nic_time()) <= nic_time()) next = wall;
  }
  return next;
}

fabric::Status FabricTask::status() {
  fabric::Status status;
  lcore_.call([&] { status = network_.status(); });
  return status;
}

fabric::History FabricTask::history() {
  fabric::History history;
  lcore_.call([&] { history = network_.history(); });
  return history;
}

FabricPace FabricTask::pace() {
  FabricPace pace;
  lcore_.call([&] {
    pace = {.wall = network_.now() + clock_.lag(),
            .busy_fabric = network_.time_busy(),
            .busy_wall = network_.time_busy() + clock_.lag()};
  });
  return pace;
}

void FabricTask::set_link_fault(size_t link, const fabric::Fault& fault) {
  lcore_.call([&] { network_.set_link_fault(link, fault); });
  announce_link_states();
}

void FabricTask::set_switch_fault(fabric::NodeId node, const fabric::Fault& fault) {
  lcore_.call([&] { network_.set_switch_fault(node, fault); });
  announce_link_states();
}

void FabricTask::announce_link_states() {
  for (const Nic& nic : nics_) nic.device->is_up();
}

void FabricTask::attach_capture(fabric::PortId port, Recorder& recorder, uint8_t interface) {
  lcore_.call([&] {
    captures_.attach(port, recorder, interface);
    network_.watch(port, true);
  });
}

uint64_t FabricTask::detach_capture(fabric::PortId port, Recorder& recorder) {
  uint64_t missed = 0;
  lcore_.call([&] {
    missed = captures_.detach(port, recorder);
    network_.watch(port, captures_.count(port) != 0);
  });
  return missed;
}

}  // namespace urnic::dataplane
