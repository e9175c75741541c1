// The commands that describe devices: device.list, stats, usage and history.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "ctrl/json/commands.h"
#include "ctrl/json/fabric_names.h"
#include "ctrl/json/fabric_state.h"
#include "ctrl/json/memory.h"

namespace urnic::ctrl {
namespace {

/// The results of `describe`, run under the control lock, for the device named or else for them
/// all.
Json for_devices(const Request& request, Json (*describe)(Adapter&)) {
  Json results = Json::array();
  for (Adapter* adapter : request.chosen_adapters()) {
    results.push_back(request.control.call([&] { return describe(*adapter); }));
  }
  return results;
}

Json describe_device(Adapter& adapter) {
  const config::DeviceSettings& settings = adapter.device().settings();
  const transport::Port& port = adapter.device().port();
  Json gids = Json::array();
  for (size_t index = 0; index < port.gids.size(); ++index) {
    if (port.has_gid(index))
      gids.push_back({{"index", index}, {"address", port.gids[index].to_string()}});
  }
  Json routes = Json::array();
  for (const config::Route& route : adapter.device().host().routes()) {
    if (!route.gateway) continue;
    routes.push_back(
        {{"to", fmt::format("{}/{}", route.network.ip.to_string(), route.network.prefix_length)},
         {"via", route.gateway->to_string()}});
  }
  const std::string& interface = settings.shared_interface();
  return {{"name", settings.name},
          {"port", adapter.device().link().driver},
          {"interface", or_null(!interface.empty(), interface)},
          {"state", adapter.device().is_up() ? "active" : "down"},
          {"mac", settings.mac.to_string()},
          {"mtu", port.ethernet_mtu},
          {"active_mtu", transport::bytes_of(port.active_mtu())},
          {"vlan", settings.vlan ? Json(*settings.vlan) : Json()},
          {"vni", settings.overlay ? Json(settings.overlay->vni) : Json()},
          {"guid", fmt::format("{:02x}", fmt::join(settings.mac.eui64(), ""))},
          {"gids", gids},
          {"routes", routes},
          {"clients", adapter.in_use(Resource::kContext)},
          {"qps", adapter.device().tables().qps.size()}};
}

Json values_by_name(const transport::Counters& counters) {
  Json values = Json::object();
  for (size_t i = 0; i < counters.values.size(); ++i) {
    values[std::string(transport::kCounterNames[i])] = counters.values[i];
  }
  return values;
}

Json describe_counters(Adapter& adapter) {
  dataplane::Device& device = adapter.device();
  const std::vector<transport::Counters> of_lcores = device.lcore_counters();
  Json lcores = Json::array();
  std::ranges::transform(of_lcores, std::back_inserter(lcores), values_by_name);
  return {{"name", adapter.name()},
          {"counters", values_by_name(device.total_of(of_lcores))},
          {"lcores", lcores},
          {"memory", describe_memory(device.tables().keys.bytes())}};
}

constexpr auto kResourceKeys = std::to_array<const char*>(
    {"contexts", "segments", "channels", "pds", "xrcds", "regions", "windows", "device_memory",
     "cqs", "srqs", "qps", "ahs", "flows", "counters", "indirection_tables"});
static_assert(kResourceKeys.size() == static_cast<size_t>(Resource::kCount));

Json describe_usage(const Adapters& adapters) {
  Json usage = Json::object();
  const auto add = [&](const char* key, int64_t amount) {
    usage[key] = usage.value(key, int64_t{0}) + amount;
  };
  std::set<const dataplane::Mempool*> pools;
  for (const auto& adapter : adapters) {
    for (size_t i = 0; i < kResourceKeys.size(); ++i) {
      add(kResourceKeys[i], static_cast<int64_t>(adapter->in_use(static_cast<Resource>(i))));
    }
    add("connections", static_cast<int64_t>(adapter->qp1().connections().size()));
    dataplane::Device& device = adapter->device();
    if (pools.insert(&device.pool()).second) add("mbufs", device.pool().in_use());
    device.lcores().call_each(
        [&](unsigned lcore) { add("mbufs", -int64_t{device.lane(lcore).spare_buffers()}); });
  }
  return usage;
}

Json describe_history(const Adapters& adapters) {
  uint64_t listings = 0;
  uint64_t contexts = 0;
  uint64_t qps = 0;
  for (const auto& adapter : adapters) {
    listings += adapter->listings();
    contexts += adapter->ever_used(Resource::kContext);
    qps += adapter->ever_used(Resource::kQp);
  }
  return {{"listings", listings}, {"contexts", contexts}, {"qps", qps}};
}

Json list_devices(const Request& request) { return for_devices(request, describe_device); }

Json list_counters(const Request& request) {
  if (const auto ports = ports_in_place_of_device(request)) {
    return Json::array({count_fabric_part(request, *ports)});
  }
  Json devices = for_devices(request, describe_counters);
  // Scripts take each item for a device, so the fabric's ports cannot be items themselves.
  if (request.has_fabric()) devices.front()["fabric"] = count_fabric_of_devices(request);
  return devices;
}

Json count_usage(const Request& request) {
  return request.control.call([&] { return describe_usage(request.adapters); });
}

Json count_history(const Request& request) {
  return request.control.call([&] { return describe_history(request.adapters); });
}

}  // namespace

std::span<const JsonCommand> device_commands() {
  static constexpr JsonCommand kRows[] = {
      {"device.list", list_devices, Caller::kAnyone},
      {"stats", list_counters, Caller::kAnyone},
      {"usage", count_usage, Caller::kOperator},
      {"history", count_history, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
