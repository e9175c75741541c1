#include "fabric.h"

namespace urnic::test {
namespace {

constexpr size_t kHostMemoryBytes = 1U << 20;
/// With the headers of a middle packet over IPv4.
constexpr uint64_t kFullFrameBytes = kMtu + 58;

std::vector<wire::MacAddress> macs_of_hosts(size_t count) {
  std::vector<wire::MacAddress> macs;
  for (size_t index = 0; index < count; ++index) macs.push_back(Host::mac_of(index + 1));
  return macs;
}

fabric::Topology topology_for(const SwitchOptions& options) {
  // A lone queue can have half of the buffer.
  return {{{.name = "switch",
            .hosts = host_names(0, options.hosts),
            .host_link = {options.link_gbps, options.delay},
            .buffer_bytes = 2 * kFullFrameBytes * options.queue_frames,
            .ecn = {{20 * kFullFrameBytes, 400 * kFullFrameBytes, 0.05}}}}};
}

}  // namespace

std::vector<std::string> host_names(unsigned first, unsigned count) {
  std::vector<std::string> names;
  for (unsigned i = first; i < first + count; ++i) names.push_back("host" + std::to_string(i));
  return names;
}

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

Fabric::Fabric(const fabric::Topology& topology)
    : network_(topology, macs_of_hosts(topology.nics().size())) {
  for (fabric::NodeId nic = 0; nic < network_.layout().nics().size(); ++nic) {
    const fabric::SwitchSettings& settings = network_.layout().switch_settings(nic);
    hosts_.emplace_back(
        nic + 1, kHostMemoryBytes,
        transport::CongestionSettings{.line_rate_gbps = settings.host_link.rate_gbps},
        settings.trust);
  }
}

Fabric::Fabric(const SwitchOptions& options)
    : network_(topology_for(options), macs_of_hosts(options.hosts)) {
  for (uint8_t id = 1; id <= options.hosts; ++id) {
    hosts_.emplace_back(id, kHostMemoryBytes, options.congestion);
  }
  network_.set_link_fault(0, {.rate_gbps = options.bottleneck_gbps, .loss = options.loss});
}

Fabric::Flow& Fabric::add_flow(size_t from, size_t to, ibv_wr_opcode opcode, uint32_t length,
                               const Options& options) {
  return flows_.emplace_back(hosts_[from], hosts_[to], opcode, length, options);
}

uint64_t Fabric::count(Counter counter) {
  uint64_t sum = 0;
  for (Host& host : hosts_) sum += host.count(counter);
  return sum;
}

uint64_t Fabric::count(fabric::PortCounter counter) const {
  uint64_t sum = 0;
  for (const fabric::PortStatus& port : network_.status().ports) sum += port.counters.*counter;
  return sum;
}

fabric::PortCounters Fabric::counters_of(std::string_view port) const {
  return network_.status().ports[network_.layout().find_port(port).value()].counters;
}

void Fabric::serve(fabric::NodeId nic) {
  Host& host = hosts_[nic];
  transport::Engine& engine = host.engine;
  engine.set_time(network_.now());
  while (const fabric::PacketPointer packet = network_.receive(nic)) {
    host.receive({{{packet->bytes().begin(), packet->bytes().end()}}});
  }
  engine.handle_timeouts();
  for (Flow& flow : flows_) {
    if (&flow.requester.host == &host) flow.top_up();
  }
  program(nic);

  // As a real port does, a link that is not modelled takes a burst when it has sent the one before.
  const bool is_modelled = engine.modelled_link().has_value();
  const auto can_send = [&] {
    if (is_modelled) engine.scheduler().set_backlogged(network_.backlogged(nic));
    return engine.has_work() && (is_modelled || network_.backlogged(nic) == 0);
  };
  for (const Frame& frame : can_send() ? host.transmit_burst(is_modelled ? 4 : 32) : Frames{}) {
    fabric::PacketPointer packet = network_.make_packet(frame.bytes.size());
    std::ranges::copy(frame.bytes, packet->bytes().begin());
    network_.send(nic, std::move(packet));
  }
  const Time next_burst = std::max(network_.link_free_at(nic), network_.now() + 1ns);
  network_.wake_nic_at(nic,
                       std::min(engine.next_deadline(), can_send() ? next_burst : fabric::kNever));
}

Fabric::Report Fabric::run_for(Time duration) {
  constexpr Time kSampleInterval = 10us;
  Report report;
  const uint64_t earlier_overflows = count(&fabric::PortCounters::drop_buffer_full);
  for (Flow& flow : flows_) flow.bytes = 0;
  for (fabric::NodeId nic = 0; nic < hosts_.size(); ++nic) serve(nic);
  double samples = 0;
  for (const Time end = network_.now() + duration; network_.now() < end;) {
    const Time limit =
        std::min(end, std::max(network_.now() + kSampleInterval, network_.next_event()));
    while (const std::optional<fabric::NodeId> nic = network_.run_until(limit)) serve(*nic);
    const uint64_t bytes = network_.status().ports[fabric::peer_of(0)].queue_bytes[0];
    const double depth = static_cast<double>(bytes) / kFullFrameBytes;
    report.mean_depth += (depth - report.mean_depth) / ++samples;
    report.max_depth = std::max(report.max_depth, depth);
  }
  report.overflows = count(&fabric::PortCounters::drop_buffer_full) - earlier_overflows;
  add_rates(report, duration);
  return report;
}

void Fabric::add_rates(Report& report, Time duration) const {
  double squares = 0;
  for (const Flow& flow : flows_) {
    const double gbps =
        8.0 * static_cast<double>(flow.bytes) / static_cast<double>(duration.count());
    report.flow_gbps.push_back(gbps);
    report.gbps += gbps;
    squares += gbps * gbps;
  }
  report.fairness = report.gbps * report.gbps / (static_cast<double>(flows_.size()) * squares);
}

}  // namespace urnic::test
