#include "cli/output/prometheus.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "abi/copy_reasons.h"

namespace urnic::cli {
namespace {

template <typename Read>
void print_family(const std::string& name, const char* type, const std::string& help,
                  const Json& devices, Read read) {
  fmt::print("# HELP urnic_{0} {1}\n# TYPE urnic_{0} {2}\n", name, help, type);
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

}  // namespace urnic::cli
