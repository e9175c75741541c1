#include "cli/launch/run/run_plan.h"

#include <fmt/format.h>
#include <sched.h>

#include "cli/launch/namespaces/network_namespace.h"
#include "cli/launch/run/private_directory.h"
#include "config/fabric/fabric_file.h"
#include "steering/language/language.h"

namespace urnic::cli {
namespace {

using config::DeviceSettings;

/// With no `loopback`, the addresses are for a private namespace, where nothing else has them.
std::vector<std::string> node_defaults(unsigned nodes,
                                       const std::optional<LoopbackSubnet>& loopback) {
  std::vector<std::string> defaults;
  for (unsigned node = 0; node < nodes; ++node) {
    defaults.push_back(fmt::format(
        "device+={{addresses=[{}/24, {}/64]}}",
        loopback ? loopback->ipv4(node) : fmt::format("198.18.0.{}", node + 1),
        loopback ? loopback->ipv6(node) : fmt::format("fd75:726e:6963::{:x}", node + 1)));
  }
  return defaults;
}

/// Nothing if the run's devices are on the built-in switch.
std::optional<fabric::Topology> choose_fabric(const RunOptions& options) {
  if (!options.has_fabric()) return std::nullopt;
  if (!options.makes_cluster()) {
    throw abi::Error(EINVAL,
                     "--report describes a cluster's fabric; add --hosts N or --fabric FILE");
  }
  if (!options.fabric) return numbered_hosts_on_one_switch(*options.hosts);
  fabric::Topology topology = config::load_fabric(*options.fabric);
  if (const size_t count = topology.hosts().size(); options.hosts.value_or(count) != count) {
    throw abi::Error(EINVAL, fmt::format("--hosts {} disagrees with {}, which names {}; leave "
                                         "--hosts out, since a fabric's file implies it",
                                         *options.hosts, *options.fabric, count));
  }
  return topology;
}

config::Overrides run_overrides(const RunOptions& options) {
  config::Overrides overrides{.assignments = options.assignments, .fabric = choose_fabric(options)};
  if (options.lcores) {
    overrides.add_option("--lcores", "dataplane.lcores", std::to_string(*options.lcores));
  }
  overrides.add_option("--dma", "dataplane.dma", options.dma);
  if (options.verbose) overrides.options.push_back({"--verbose", "log_level", "debug"});
  if (options.log) overrides.options.push_back({"--log", "log_explanations", "only"});

  const auto refuse = [&](std::initializer_list<const char*> keys, const std::string& reason) {
    for (const char* key : keys) overrides.refusals[key] = reason;
  };
  const std::string way_out = "; start urnicd with this key, and use `urnic exec`";
  refuse({"socket", "device.socket"}, "a run has one private socket, in URNIC_SOCKET" + way_out);
  refuse({"fabric"}, "a run must make the fabric's hosts; use --fabric FILE");
  refuse({"access"}, "a run's daemon serves only the run's command" + way_out);
  refuse({"device.interface", "device.dpdk", "device.tap"},
         "a run's devices stay on a private switch, away from any network" + way_out);
  if (options.makes_cluster()) {
    refuse({"device"}, "a cluster makes its own devices; use keys such as device.host0.mtu");
    refuse({"device.name"},
           "a cluster's devices are named after their hosts; set "
           "device.verbs_name to change the name that programs see");
  } else {
    refuse({"device"},
           "a run makes its own devices; use --nodes, and keys such as device.urnic0.mtu");
  }
  if (options.flows) {
    refuse({"device.flows", "device.flow_file"},
           "this conflicts with --flows, which replaces every device's rules; give the file as "
           "--set device.flow_file=FILE instead");
  }
  return overrides;
}

void check_cpus(const std::vector<unsigned>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t allowed;
  abi::checked(::sched_getaffinity(0, sizeof(allowed), &allowed), "cannot read the CPU affinity");
  for (const unsigned cpu : cpus) {
    if (CPU_ISSET(cpu, &allowed)) continue;
    // CPU_ISSET is false for a number that is out of range.
    unsigned gap = 1;
    while (!CPU_ISSET(cpu - gap, &allowed) && !CPU_ISSET(cpu + gap, &allowed)) ++gap;
    throw abi::Error(
        EINVAL,
        fmt::format("--set dataplane.cpu: this process may not use CPU {}; the nearest is {}", cpu,
                    CPU_ISSET(cpu - gap, &allowed) ? cpu - gap : cpu + gap));
  }
}

bool share_a_segment(const DeviceSettings& one, const DeviceSettings& other) {
  const auto vni = [](const DeviceSettings& device) {
    return device.overlay ? std::optional(device.overlay->vni) : std::nullopt;
  };
  return one.vlan == other.vlan && vni(one) == vni(other);
}

/// The first administrator that the device can reach without a router, or else the device itself.
/// Unless --set divides the network, the first device so serves all.
wire::IpAddress choose_administrator(const DeviceSettings& device,
                                     const std::vector<DeviceSettings>& devices) {
  for (const DeviceSettings& other : devices) {
    const bool serves =
        other.administrator && config::has_address(other.addresses, *other.administrator);
    if (!serves || !share_a_segment(device, other)) continue;
    for (const config::Address& address : other.addresses) {
      const auto is_beside = [&](const config::Address& own) { return own.covers(address.ip); };
      if (std::ranges::any_of(device.addresses, is_beside)) return address.ip;
    }
  }
  return main_address(device);
}

}  // namespace

RunPlan::RunPlan(const RunOptions& options) {
  const bool has_namespace = options.namespace_option() != nullptr;
  if (!has_namespace) loopback_.emplace();
  const config::Overrides overrides = run_overrides(options);
  // The built-in switch has the NICs that a fabric of one switch would have.
  const std::vector<fabric::Nic> nics =
      overrides.fabric.value_or(numbered_hosts_on_one_switch(options.hosts.value_or(0))).nics();
  std::vector<std::string> defaults =
      options.makes_cluster() ? cluster_defaults(nics) : node_defaults(options.nodes, loopback_);
  defaults.insert(defaults.end(), {"log_level=warn", "log_explanations=once"});
  config_ = config::config_from_defaults("--set", defaults, overrides);
  if (options.log && (config_.log_level == "error" || config_.log_level == "off")) {
    throw abi::Error(EINVAL,
                     "--set log_level: --log would lose the explanations, which are warnings; set "
                     "warn, or add --no-explain and leave --log out");
  }
  check_cpus(config_.dataplane.cpus);
  for (DeviceSettings& device : config_.dataplane.devices) {
    if (device.addresses.empty()) {
      throw abi::Error(EINVAL, fmt::format("--set device.addresses: {} has no address by which the "
                                           "command could find it; give it one",
                                           device.name));
    }
    if (!device.administrator) device.administrator = choose_administrator(device, devices());
    if (has_namespace && device.netdev.empty()) device.netdev = device.name_for_programs();
  }
  hosts_ = group_into_hosts(nics, config_);
  for (const Host& host : hosts_) check_interface_names(options.namespace_option(), host.devices);
  if (has_namespace && hosts_.empty()) check_interface_names("--netns", devices());
}

std::vector<std::string> RunPlan::rule_files() const {
  std::vector<std::string> files;
  for (const auto& [device, written] : config_.written) {
    if (!written.flow_file.empty()) files.push_back(written.flow_file);
  }
  return files;
}

void RunPlan::write_config(const std::filesystem::path& path, bool admits_others) const {
  config::Config config = config_;
  if (admits_others) config.access.mode = 0666;
  for (auto& [device, written] : config.written) {
    if (!written.socket.empty()) written.socket = path.parent_path() / written.socket;
  }
  // The daemon gets the fabric and the rules that were checked, since a file may have been a pipe.
  if (config.dataplane.fabric) {
    config.fabric_file = path.parent_path() / "fabric.toml";
    write_run_file(config.fabric_file, config::list_fabric(*config.dataplane.fabric));
  }
  for (const auto& [device, flows] : config.flows) {
    if (config.written[device].flow_file.empty()) continue;
    std::string lines;
    for (const steering::Rule& rule : flows.rules()) lines += to_string(rule) + "\n";
    config::WrittenDevice& written = config.written[device];
    written.flows.clear();
    written.flow_file = path.parent_path() / (device + ".rules");
    write_run_file(written.flow_file, lines);
  }
  write_run_file(path, config::list_config(config));
}

}  // namespace urnic::cli
