#include "cli/output/prometheus.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "abi/copy_reasons.h"

namespace urnic::cli {
namespace {

void print_family_head(const std::string& name, const char* type, const std::string& help) {
  fmt::print("# HELP urnic_{0} {1}\n# TYPE urnic_{0} {2}\n", name, help, type);
}

template <typename Read>
void print_family(const std::string& name, const char* type, const std::string& help,
                  const Json& devices, Read read) {
  print_family_head(name, type, help);
  for (const Json& device : devices) {
    const uint64_t value = read(device);
    fmt::print("urnic_{}{{device=\"{}\"}} {}\n", name, device.at("name").get<std::string>(), value);
  }
}

void print_memory_families(const Json& stats) {
  print_family("shared_bytes", "gauge", "Registered bytes that the daemon maps.", stats,
               [](const Json& device) { return device.at("memory").at("shared_bytes"); });
  print_family("lost_bytes", "gauge", "Registered bytes whose pages could not be kept.", stats,
               [](const Json& device) { return device.at("memory").at("lost_bytes"); });
  fmt::print(
      "# HELP urnic_copied_bytes Registered bytes that the daemon copies, by reason.\n"
      "# TYPE urnic_copied_bytes gauge\n");
  for (const Json& device : stats) {
    const Json& reasons = device.at("memory").at("copied_because");
    for (const abi::CopyReasonInfo& info : abi::kCopyReasonTable) {
      fmt::print("urnic_copied_bytes{{device=\"{}\",reason=\"{}\"}} {}\n",
                 device.at("name").get<std::string>(), info.name,
                 reasons.value(std::string(info.name), uint64_t{0}));
    }
  }
}

/// `read` gives a port's number, or an array with one for each priority.
void print_port_family(const std::string& name, const char* type, const std::string& help,
                       const Json& ports, const std::function<Json(const Json&)>& read) {
  print_family_head("fabric_" + name, type, help);
  for (const Json& port : ports) {
    const std::string start = fmt::format("urnic_fabric_{}{{port={},node={}", name,
                                          port.at("name").dump(), port.at("node").dump());
    const Json value = read(port);
    if (!value.is_array()) fmt::print("{}}} {}\n", start, value.dump());
    for (size_t priority = 0; value.is_array() && priority < value.size(); ++priority) {
      fmt::print("{},priority=\"{}\"}} {}\n", start, priority, value[priority].dump());
    }
  }
}

}  // namespace

void print_prometheus_metrics(const Json& devices, const Json& stats) {
  print_family("port_active", "gauge", "Whether the port is active.", devices,
               [](const Json& device) { return device.at("state") == "active" ? 1 : 0; });
  print_family("clients", "gauge", "Open device contexts.", devices,
               [](const Json& device) { return device.at("clients"); });
  print_family("qps", "gauge", "Queue pairs.", devices,
               [](const Json& device) { return device.at("qps"); });
  if (stats.empty()) return;
  print_memory_families(stats);
  for (const auto& counter : stats.front().at("counters").items()) {
    const std::string& name = counter.key();
    print_family(name + "_total", "counter", "The port's hw_counters/" + name + ".", stats,
                 [&](const Json& device) { return device.at("counters").at(name); });
  }
}

void print_prometheus_fabric(const Json& fabric) {
  print_family_head("fabric_time_seconds_total", "counter", "Fabric time since the start.");
  fmt::print("urnic_fabric_time_seconds_total {}\n", fabric.at("fabric_ns").get<double>() / 1e9);
  const Json& ports = fabric.at("ports");
  if (ports.empty()) return;
  print_port_family("port_up", "gauge", "Whether the port's link is up.", ports,
                    [](const Json& port) { return port.at("state") == "up" ? 1 : 0; });
  print_port_family("rate_gbps", "gauge", "The link's rate, as faults have left it.", ports,
                    [](const Json& port) { return port.at("rate_gbps"); });
  print_port_family("queue_bytes", "gauge", "What waits to leave by the port.", ports,
                    [](const Json& port) { return port.at("by_priority").at("queue_bytes"); });
  print_port_family("peak_queue_bytes", "gauge", "The most that has waited at once.", ports,
                    [](const Json& port) { return port.at("peak_queue_bytes"); });
  print_port_family("tx_priority_packets_total", "counter", "Frames sent, by priority.", ports,
                    [](const Json& port) { return port.at("by_priority").at("tx_packets"); });
  for (const auto& counter : ports.front().at("counters").items()) {
    const std::string& name = counter.key();
    print_port_family(name + "_total", "counter", "The port's " + name + ".", ports,
                      [&](const Json& port) { return port.at("counters").at(name); });
  }
}

}  // namespace urnic::cli
