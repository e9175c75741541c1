#include "fabric.h"

namespace urnic::test {
namespace {

constexpr size_t kStationMemoryBytes = 1U << 20;

Time time_on_wire(const Frame& frame, double gbps) {
  constexpr size_t kPreambleCheckAndGap = 24;
  return Time(
      std::llround(8.0 * static_cast<double>(frame.bytes.size() + kPreambleCheckAndGap) / gbps));
}

size_t destination_of(const Frame& frame) { return frame.bytes[sizeof(wire::MacAddress) - 1] - 1; }

}  // namespace

Fabric::Flow::Flow(Host& from, Host& to, ibv_wr_opcode opcode, uint32_t length,
                   const Options& options)
    : requester(from, options), responder(to, options), work{opcode, {from.sge(0, length)}} {
  requester.connect(responder);
  responder.connect(requester);
}

void Fabric::Flow::top_up() {
  for (const abi::Completion& completion : requester.send_cq.poll()) {
    ASSERT_EQ(completion.status, kSuccess);
    bytes += completion.byte_length;
    --open;
  }
  for (; open < depth; ++open) requester.post(work);
}

Fabric::Station::Station(uint8_t id, const transport::CongestionSettings& congestion)
    : host(id, kStationMemoryBytes, congestion) {}

Fabric::Fabric(const FabricOptions& options) : options_(options) {
  for (uint8_t id = 1; id <= options.hosts; ++id) stations_.emplace_back(id, options.congestion);
}

Fabric::Flow& Fabric::add_flow(size_t from, size_t to, ibv_wr_opcode opcode, uint32_t length,
                               const Options& options) {
  return flows_.emplace_back(stations_[from].host, stations_[to].host, opcode, length, options);
}

uint64_t Fabric::count(Counter counter) {
  uint64_t sum = 0;
  for (Station& station : stations_) sum += station.host.count(counter);
  return sum;
}

/// As a port does, the link takes a burst only when it has sent the one before.
void Fabric::transmit(Station& station) {
  constexpr size_t kBurst = 32;
  if (station.uplink_free > now_ || !station.host.engine.has_work()) return;
  station.uplink_free = now_;
  for (Frame& frame : station.host.transmit_burst(kBurst)) {
    station.uplink_free += time_on_wire(frame, options_.link_gbps);
    if (happens(options_.loss)) continue;
    flights_.emplace(station.uplink_free + options_.delay, Flight{std::move(frame), false});
  }
}

void Fabric::forward(Frame frame) {
  const size_t port = destination_of(frame);
  std::deque<Time>& queue = stations_[port].departures;
  while (!queue.empty() && queue.front() <= now_) queue.pop_front();
  const auto depth = static_cast<double>(queue.size());
  if (port == 0) {
    report_.mean_depth += (depth - report_.mean_depth) / static_cast<double>(++arrivals_);
    report_.max_depth = std::max(report_.max_depth, queue.size());
  }
  if (queue.size() >= options_.queue_frames) {
    ++report_.overflows;
    return;
  }
  const double ramp = (depth - options_.mark_from) / (options_.mark_all_from - options_.mark_from);
  if (ramp >= 1 || happens(ramp * options_.mark_chance)) frame.mark_congestion();
  const double gbps =
      options_.bottleneck_gbps && port == 0 ? *options_.bottleneck_gbps : options_.link_gbps;
  queue.push_back((queue.empty() ? now_ : queue.back()) + time_on_wire(frame, gbps));
  flights_.emplace(queue.back() + options_.delay, Flight{std::move(frame), true});
}

Time Fabric::next_event() const {
  Time next = flights_.empty() ? transport::kNever : flights_.begin()->first;
  for (const Station& station : stations_) {
    const transport::Engine& engine = station.host.engine;
    next = std::min(next, engine.next_deadline());
    if (engine.has_work()) next = std::min(next, std::max(now_, station.uplink_free));
  }
  return next;
}

Fabric::Report Fabric::run_for(Time duration) {
  report_ = {};
  arrivals_ = 0;
  for (Flow& flow : flows_) flow.bytes = 0;
  for (const Time end = now_ + duration; now_ < end;) {
    for (Flow& flow : flows_) flow.top_up();
    for (Station& station : stations_) transmit(station);
    now_ = std::min(end, next_event());
    for (Station& station : stations_) station.host.advance_to(now_);
    while (!flights_.empty() && flights_.begin()->first == now_) {
      Flight flight = std::move(flights_.extract(flights_.begin()).mapped());
      if (flight.switched) {
        stations_[destination_of(flight.frame)].host.receive({flight.frame});
      } else {
        forward(std::move(flight.frame));
      }
    }
  }

  double squares = 0;
  for (const Flow& flow : flows_) {
    const double gbps =
        8.0 * static_cast<double>(flow.bytes) / static_cast<double>(duration.count());
    report_.flow_gbps.push_back(gbps);
    report_.gbps += gbps;
    squares += gbps * gbps;
  }
  report_.fairness = report_.gbps * report_.gbps / (static_cast<double>(flows_.size()) * squares);
  return report_;
}

}  // namespace urnic::test
