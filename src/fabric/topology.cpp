#include "fabric/topology.h"

#include <algorithm>
#include <cstring>

namespace urnic::fabric {

std::vector<std::string> Topology::hosts() const {
  std::vector<std::string> names;
  for (const SwitchSettings& one : switches) {
    names.insert(names.end(), one.hosts.begin(), one.hosts.end());
  }
  std::ranges::sort(names, [](const std::string& one, const std::string& other) {
    if (one == "host0" || other == "host0") return other != "host0";
    return ::strverscmp(one.c_str(), other.c_str()) < 0;
  });
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

std::vector<Nic> Topology::nics() const {
  std::vector<Nic> all;
  for (const std::string& host : hosts()) {
    unsigned index = 0;
    for (size_t at = 0; at < switches.size(); ++at) {
      if (std::ranges::count(switches[at].hosts, host) == 0) continue;
      all.push_back({host, index, nic_name(host, index), at});
      ++index;
    }
  }
  return all;
}

std::string nic_name(const std::string& host, unsigned index) {
  return index == 0 ? host : host + "_" + std::to_string(index);
}

Topology single_switch(std::vector<std::string> hosts) {
  return {{{.name = "switch0",
            .hosts = std::move(hosts),
            .pfc = wire::kAllPriorities,
            .ecn = EcnSettings{}}}};
}

}  // namespace urnic::fabric
