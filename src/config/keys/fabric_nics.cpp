#include "config/keys/fabric_nics.h"

#include <filesystem>

#include "config/fabric/fabric_file.h"
#include "config/types/spelling.h"

namespace urnic::config {

Type fabric_path(Config& config) {
  Type type = text(config.fabric_file, "a path");
  type.read = [&config](const Value& value) {
    const std::string path = value.path();
    config.dataplane.fabric = value.blame([&] { return load_fabric(path); });
    config.fabric_file = std::filesystem::absolute(path);
  };
  return type;
}

void take_link_rate(DeviceSettings& device, const std::string& nic_name,
                    const fabric::Topology& topology) {
  for (const fabric::Nic& nic : topology.nics()) {
    if (nic.name != nic_name) continue;
    transport::CongestionSettings& congestion = device.congestion;
    congestion.line_rate_gbps = topology.switches[nic.switch_index].host_link.rate_gbps;
    congestion.min_rate_gbps = std::min(congestion.min_rate_gbps, congestion.line_rate_gbps);
  }
}

void check_fabric(const Settings& settings, const Value& root) {
  if (settings.lcores != 1) {
    root.needed("dataplane").needed("lcores").expected("1", "a fabric runs on one lcore");
  }
  std::vector<std::string> nics;
  for (const fabric::Nic& nic : settings.fabric->nics()) nics.push_back(nic.name);
  std::vector<std::string> unclaimed = nics;
  for (const DeviceSettings& device : settings.devices) std::erase(unclaimed, device.name);

  const std::vector<Value> tables = root.needed("device").list("", kMaxDevices);
  for (size_t at = 0; at < tables.size(); ++at) {
    const DeviceSettings& device = settings.devices[at];
    const Value name = tables[at]["name"].value_or(tables[at]);
    const bool is_nic = std::ranges::count(nics, device.name) != 0;
    if (is_nic && !device.is_on_switch()) {
      name.fail(
          fmt::format("{} is a NIC of the fabric, so it cannot have the link \"{}\"; rename it",
                      device.name, on_one_line(device.describe_link())));
    }
    if (!is_nic && device.is_on_switch()) {
      name.fail(fmt::format("the fabric has no NIC called {}; {}", device.name,
                            unclaimed.empty() ? "add it to a switch's `hosts`"
                                              : "the nearest without a device is " +
                                                    nearest_word(device.name, unclaimed)));
    }
  }
  if (!unclaimed.empty()) {
    root.needed("fabric").fail(
        fmt::format("its NIC {0} has no device; add a [[device]] table with name = \"{0}\"",
                    unclaimed.front()));
  }
}

}  // namespace urnic::config
