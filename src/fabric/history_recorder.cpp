#include "fabric/history_recorder.h"

#include <algorithm>

#include "fabric/samples.h"

namespace urnic::fabric {
namespace {

bool is_in_a_flow(const Packet& packet, const wire::RocePacket& roce) {
  constexpr wire::Qpn kManagementQp{1};
  return packet.destination != Packet::kEveryNic && roce.destination_qp() != kManagementQp &&
         roce.info->operation != wire::Operation::kAck &&
         roce.info->operation != wire::Operation::kCongestionNotice;
}

}  // namespace

HistoryRecorder::HistoryRecorder(std::span<Port> ports, const Routes& routes)
    : ports_(ports), routes_(routes), at_start_of_step_(ports.size()) {
  history_.ports.resize(ports.size());
}

void HistoryRecorder::end_steps(Time now) {
  while (now >= step_end_) {
    // After a step in which no port did anything, none does until the next event.
    const Time next = end_step() ? step_end_ : now;
    while (active_steps_.size() >= History::kStepsToDouble &&
           samples_ >= History::kSamplesToDouble) {
      double_step();
    }
    step_ = next / history_.step;
    step_end_ = static_cast<Time::rep>(step_ + 1) * history_.step;
  }
}

std::optional<PortSample> HistoryRecorder::sample_of(PortId port, Time now) const {
  const PortCounters& before = at_start_of_step_[port];
  const PortCounters after = ports_[port].counters_at(now);
  const PortSample sample{.step = step_,
                          .tx_bytes = after.tx_bytes - before.tx_bytes,
                          .tx_busy_ns = after.tx_busy_ns - before.tx_busy_ns,
                          .peak_queue_bytes = ports_[port].peak_queue_bytes_in_step,
                          .ecn_marked = after.ecn_marked - before.ecn_marked,
                          .tx_pause_frames = after.tx_pause_frames - before.tx_pause_frames,
                          .paused_ns = after.paused_ns - before.paused_ns,
                          .drops = after.drops() - before.drops()};
  const bool is_empty = (sample.tx_bytes | sample.tx_busy_ns | sample.peak_queue_bytes |
                         sample.tx_pause_frames | sample.paused_ns | sample.drops) == 0;
  return is_empty ? std::nullopt : std::optional(sample);
}

/// False if no port has a sample for it.
bool HistoryRecorder::end_step() {
  bool is_active = false;
  for (PortId port = 0; port < ports_.size(); ++port) {
    const std::optional<PortSample> sample = sample_of(port, step_end_);
    if (!sample) continue;
    samples_ += append(history_.ports[port], *sample);
    at_start_of_step_[port] = ports_[port].counters_at(step_end_);
    ports_[port].peak_queue_bytes_in_step = ports_[port].queues.bytes();
    is_active = true;
  }
  if (is_active && (active_steps_.empty() || active_steps_.back() != step_)) {
    active_steps_.push_back(step_);
  }
  return is_active;
}

void HistoryRecorder::double_step() {
  samples_ = fabric::double_step(history_);
  for (uint64_t& step : active_steps_) step /= 2;
  active_steps_.erase(std::unique(active_steps_.begin(), active_steps_.end()), active_steps_.end());
}

void HistoryRecorder::note_entry(Packet& packet, const wire::RocePacket& roce, uint8_t priority,
                                 Time now) {
  if (!is_in_a_flow(packet, roce)) return;
  packet.flow = flow_of(packet, value_of(roce.destination_qp()), now);
  history_.flows[packet.flow].priority = priority;
  const Traced& traced = traced_[packet.flow];
  if (traced.generation != routes_.generation() || traced.hash != packet.hash) trace_path(packet);
}

uint32_t HistoryRecorder::flow_of(const Packet& packet, uint32_t qp, Time now) {
  constexpr uint32_t kOtherQps = UINT32_MAX;
  const uint64_t pair = uint64_t{packet.source} << 48 | uint64_t{packet.destination} << 32;
  if (const auto found = flow_ids_.find(pair | qp); found != flow_ids_.end()) return found->second;
  const bool has_room = history_.flows.size() < History::kMaxFlows;
  const auto [place, is_new] =
      flow_ids_.try_emplace(pair | (has_room ? qp : kOtherQps), history_.flows.size());
  if (is_new) {
    history_.flows.push_back({.source = packet.source,
                              .destination = packet.destination,
                              .qp = has_room ? std::optional(qp) : std::nullopt,
                              .first_sent = now});
    traced_.emplace_back();
  }
  return place->second;
}

void HistoryRecorder::trace_path(const Packet& packet) {
  traced_[packet.flow] = {routes_.generation(), packet.hash};
  std::vector<std::vector<PortId>>& paths = history_.flows[packet.flow].paths;
  std::vector<PortId> path = routes_.path(packet.source, packet.destination, packet.hash);
  std::erase(paths, path);
  if (paths.size() == History::kMaxPaths) paths.erase(paths.begin());
  paths.push_back(std::move(path));
}

void HistoryRecorder::note_arrival(const Packet& packet, Time now) {
  if (packet.flow == Packet::kNoFlow) return;
  Flow& flow = history_.flows[packet.flow];
  ++flow.packets;
  flow.bytes += packet.payload_bytes;
  flow.ecn_marked += packet.is_marked ? 1 : 0;
  flow.last_arrived = now;
  const Time latency = now - packet.sent_at;
  flow.min_latency = std::min(flow.min_latency, latency);
  flow.max_latency = std::max(flow.max_latency, latency);
  flow.total_latency += latency;
  samples_ += append(flow.samples, {step_, packet.payload_bytes});
}

void HistoryRecorder::note_fault(const FaultChange& change) {
  std::vector<FaultChange>& faults = history_.faults;
  if (faults.size() == History::kMaxFaultChanges) faults.erase(faults.begin());
  faults.push_back(change);
}

History HistoryRecorder::history(Time now) const {
  History copy = history_;
  for (PortId port = 0; port < ports_.size(); ++port) {
    if (const auto sample = sample_of(port, now)) append(copy.ports[port], *sample);
  }
  return copy;
}

}  // namespace urnic::fabric
