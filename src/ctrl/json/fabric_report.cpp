// The commands that report on a modelled fabric: fabric.report and fabric.time.
// docs/reference/report.md describes their results.
#include <cmath>

#include "ctrl/json/commands.h"
#include "ctrl/json/fabric_members.h"
#include "dataplane/fabric/fabric_control.h"
#include "report/findings.h"

namespace urnic::ctrl {
namespace {

constexpr int kReportVersion = 1;
/// It bounds the daemon's memory, and keeps the samples of a reply to about 10 MB.
constexpr size_t kMaxSampleNumbers = 2'000'000;

/// The counters that tell how a NIC met losses and marks.
constexpr std::array kReportedCounters = [] {
  using enum transport::Counter;
  return std::array{kTxQpPackets,    kRxQpPackets,      kSequenceNakReceived, kImpliedNak,
                    kRnrNakReceived, kAckTimeout,       kLossProbe,           kResentPackets,
                    kOutOfSequence,  kDuplicateRequest, kRetriesExceeded,     kEcnMarked,
                    kCnpSent,        kCnpHandled,       kCnpIgnored};
}();

/// Further digits would only lengthen the reply.
double to_millionths(double value) { return std::round(value * 1e6) / 1e6; }

template <typename Range>
Json array_of(const Range& items, const auto& describe) {
  Json array = Json::array();
  array.get_ref<Json::array_t&>().reserve(std::size(items));
  for (const auto& item : items) array.push_back(std::invoke(describe, item));
  return array;
}

/// An ordered object copies its members when it grows, so one with large members needs its room
/// from the start.
Json roomy_object() {
  constexpr size_t kMostMembers = 24;
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(kMostMembers);
  return object;
}

Json describe_pace(const dataplane::FabricPace& pace, fabric::Time now) {
  const report::Pace busy{pace.busy_fabric, pace.busy_wall};
  return {{"fabric_ns", now.count()},
          {"wall_ns", fabric::Time(pace.wall).count()},
          {"busy_fabric_ns", busy.fabric.count()},
          {"busy_wall_ns", busy.wall.count()},
          {"slowdown", to_millionths(busy.slowdown())}};
}

class ReportWriter {
 public:
  explicit ReportWriter(const report::Record& record)
      : record_(record), layout_(record.layout), analysis_(report::analyse(record)) {}

  void add_conclusions(Json& result) const {
    result["findings"] = array_of(find_words(record_, analysis_), [](const report::Finding& one) {
      return Json{{"kind", one.kind}, {"title", one.title}, {"text", one.text}};
    });
    result["bottleneck"] = analysis_.bottleneck ? bottleneck(*analysis_.bottleneck) : Json();
    result["victims"] = array_of(analysis_.victims, [&](const report::Victim& one) {
      return Json{{"flow", one.flow},
                  {"paused_port", port_name(one.paused_port)},
                  {"paused", to_millionths(one.paused)},
                  {"gbps", to_millionths(one.gbps)}};
    });
    result["uneven_paths"] = array_of(analysis_.uneven, [&](const report::UnevenPaths& one) {
      return Json{{"heavy", port_name(one.heavy)}, {"light", port_name(one.light)}};
    });
  }

  void add_data(Json& result) const {
    result["step_ns"] = record_.history.step.count();
    result["busy_steps"] = analysis_.busy;
    result["topology"] = {
        {"seed", layout_.topology().seed},
        {"nics", array_of(layout_.nics(), [&](const auto& one) { return nic(one); })},
        {"switches",
         array_of(layout_.topology().switches, [](const auto& one) { return settings(one); })}};
    result["faults"] =
        array_of(record_.history.faults, [&](const auto& one) { return fault(one); });
    Json& ports = result["ports"] = Json::array();
    for (fabric::PortId id = 0; id < layout_.ports().size(); ++id) ports.push_back(port(id));
    Json& flows = result["flows"] = Json::array();
    for (const std::string& name : name_flows(record_)) flows.push_back(flow(flows.size(), name));
  }

 private:
  [[nodiscard]] const std::string& port_name(fabric::PortId id) const {
    return layout_.ports()[id].name;
  }
  [[nodiscard]] const std::string& node_name(fabric::NodeId id) const {
    return layout_.nodes()[id].name;
  }

  [[nodiscard]] Json bottleneck(const report::Bottleneck& found) const {
    return {{"port", port_name(found.port)},
            {"steps", found.window},
            {"load", to_millionths(found.load)},
            {"shares", array_of(found.shares, [](const report::Share& share) {
               return Json{{"flow", share.flow}, {"gbps", to_millionths(share.gbps)}};
             })}};
  }

  [[nodiscard]] Json nic(const fabric::Nic& one) const {
    return {{"name", one.name},
            {"host", one.host},
            {"switch", layout_.topology().switches[one.switch_index].name}};
  }

  static Json settings(const fabric::SwitchSettings& one) {
    Json row{{"name", one.name}, {"uplinks", array_of(one.uplinks, &fabric::Uplink::to)}};
    row.update(switch_members(one));
    return row;
  }

  [[nodiscard]] Json fault(const fabric::FaultChange& change) const {
    Json row{{"time_ns", change.time.count()},
             {"kind", change.is_switch ? "switch" : "link"},
             {"name", report::subject_of(layout_, change)}};
    row.update(fault_members(change.fault));
    row["text"] = report::describe_change(change.fault);
    return row;
  }

  [[nodiscard]] Json port(fabric::PortId id) const {
    using Sample = fabric::PortSample;
    const fabric::Layout::Port& wired = layout_.ports()[id];
    const fabric::PortStatus& status = record_.status.ports[id];
    const report::PortUse& use = analysis_.ports[id];
    Json row = roomy_object();
    row["name"] = wired.name;
    row["node"] = node_name(wired.node);
    row["peer"] = node_name(layout_.neighbour(id));
    row["rate_gbps"] = wired.link.rate_gbps;
    row["delay_ns"] = wired.link.delay.count();
    row["up"] = status.is_up;
    row["load"] = to_millionths(use.load);
    row["paused"] = to_millionths(use.paused);
    row["congested"] = use.is_congested;
    row["queued_ns"] = use.queued.count();
    row["peak_queue_bytes"] = status.peak_queue_bytes;
    row["flows"] = use.flows.size();
    Json& counters = row["counters"] = roomy_object();
    for (const auto& [name, counter] : fabric::kPortCounters) {
      counters[std::string(name)] = status.counters.*counter;
    }
    Json& samples = row["samples"] = roomy_object();
    for (const auto& [name, field] :
         {std::pair("step", &Sample::step), std::pair("tx_bytes", &Sample::tx_bytes),
          std::pair("tx_busy_ns", &Sample::tx_busy_ns),
          std::pair("peak_queue_bytes", &Sample::peak_queue_bytes),
          std::pair("ecn_marked", &Sample::ecn_marked),
          std::pair("tx_pause_frames", &Sample::tx_pause_frames),
          std::pair("paused_ns", &Sample::paused_ns), std::pair("drops", &Sample::drops)}) {
      samples[name] = array_of(record_.history.ports[id], field);
    }
    return row;
  }

  [[nodiscard]] Json flow(report::FlowId id, const std::string& name) const {
    const fabric::Flow& flow = record_.history.flows[id];
    const bool has_arrived = flow.packets != 0;
    Json row = roomy_object();
    row["name"] = name;
    row["source"] = node_name(flow.source);
    row["destination"] = node_name(flow.destination);
    row["qp"] = flow.qp ? Json(*flow.qp) : Json();
    row["priority"] = flow.priority;
    row["packets"] = flow.packets;
    row["bytes"] = flow.bytes;
    row["gbps"] = to_millionths(analysis_.flow_gbps[id]);
    row["ecn_marked"] = flow.ecn_marked;
    row["dropped"] = flow.dropped;
    row["first_sent_ns"] = flow.first_sent.count();
    row["last_arrived_ns"] = or_null(has_arrived, flow.last_arrived.count());
    row["latency_ns"] = !has_arrived ? Json()
                                     : Json{{"min", flow.min_latency.count()},
                                            {"mean", flow.total_latency.count() / flow.packets},
                                            {"max", flow.max_latency.count()}};
    row["paths"] = array_of(flow.paths, [&](const auto& path) {
      return array_of(path, [&](fabric::PortId port) { return port_name(port); });
    });
    Json& samples = row["samples"] = Json{{"step", nullptr}, {"bytes", nullptr}};
    samples["step"] = array_of(flow.samples, &fabric::FlowSample::step);
    samples["bytes"] = array_of(flow.samples, &fabric::FlowSample::bytes);
    return row;
  }

  const report::Record& record_;
  const fabric::Layout& layout_;
  report::Analysis analysis_;
};

/// Also adds each NIC's counters to `sums`.
Json describe_nic_counters(const Request& request, const fabric::Layout& layout,
                           report::NicReactions& sums) {
  using enum transport::Counter;
  Json nics = Json::array();
  for (const fabric::Nic& nic : layout.nics()) {
    dataplane::Device& device = find_adapter(request.adapters, nic.name).device();
    const transport::Counters counters = request.control.call([&] { return device.counters(); });
    sums.naks += counters[kSequenceNakReceived] + counters[kImpliedNak];
    sums.timeouts += counters[kAckTimeout];
    sums.probes += counters[kLossProbe];
    sums.resent += counters[kResentPackets];
    sums.given_up += counters[kRetriesExceeded];
    sums.discarded += counters[kOutOfSequence] + counters[kDuplicateRequest];
    sums.cnps_handled += counters[kCnpHandled];
    sums.cnps_ignored += counters[kCnpIgnored];
    Json values = roomy_object();
    for (const auto counter : kReportedCounters) {
      values[std::string(name_of(counter))] = counters[counter];
    }
    nics.push_back({{"name", nic.name}, {"counters", std::move(values)}});
  }
  return nics;
}

Json tell_fabric_time(const Request& request) {
  dataplane::FabricControl& model = request.fabric();
  return request.control.call([&] { return describe_pace(model.pace(), model.status().now); });
}

/// The control lock is held only to take copies.
Json report_on_fabric(const Request& request) {
  dataplane::FabricControl& model = request.fabric();
  report::Record record{model.layout()};
  const dataplane::FabricPace pace = request.control.call([&] {
    record.history = model.history();
    record.status = model.status();
    return model.pace();
  });
  record.pace = {pace.busy_fabric, pace.busy_wall};
  Json nics = describe_nic_counters(request, record.layout, record.nics);
  report::coarsen(record.history, kMaxSampleNumbers);

  const ReportWriter writer(record);
  Json result = roomy_object();
  result["version"] = kReportVersion;
  writer.add_conclusions(result);
  result["time"] = describe_pace(pace, record.status.now);
  writer.add_data(result);
  result["nics"] = std::move(nics);
  return result;
}

}  // namespace

std::span<const JsonCommand> fabric_report_commands() {
  static constexpr JsonCommand kRows[] = {
      {"fabric.report", report_on_fabric, Caller::kOperator},
      {"fabric.time", tell_fabric_time, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
