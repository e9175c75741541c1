#include "config/keys/device.h"

#include <filesystem>

#include "config/keys/fabric_nics.h"
#include "config/types/network_types.h"

namespace urnic::config {
namespace {

constexpr size_t kMaxRemotes = 64;
constexpr double kLeastRateGbps = 0.001;

/// A locally administered address. It holds the first IPv4 address if there is one, so that it
/// does not change when devices are reordered.
wire::MacAddress derive_mac(const std::vector<Address>& addresses, size_t index) {
  for (const Address& address : addresses) {
    const wire::Ipv4Bytes v4 = address.ip.ipv4();
    if (address.ip.is_ipv4()) return {{0x02, 0x75, v4[0], v4[1], v4[2], v4[3]}};
  }
  return {{0x02, 0x76, 0, 0, 0, static_cast<uint8_t>(index + 1)}};
}

/// Gives the device the interface's MAC and MTU, and its addresses if it follows those.
void take_from_interface(DeviceSettings& device, const HostInterface& host) {
  if (host.mtu < kMinEthernetMtu) {
    throw abi::Error(EINVAL, fmt::format("interface '{}' has MTU {}; raise it to at least {}",
                                         device.interface, host.mtu, kMinEthernetMtu));
  }
  const bool has_link_local = has_address(host.addresses, wire::IpAddress::link_local(host.mac));
  if (device.follows_addresses &&
      host.addresses.size() > kMaxAddresses + (has_link_local ? 1 : 0)) {
    throw abi::Error(EINVAL, fmt::format("interface '{}' has more than {} addresses; choose some "
                                         "with the key `addresses`",
                                         device.interface, kMaxAddresses));
  }
  device.mac = host.mac;
  device.mtu = std::min<unsigned>(host.mtu, kMaxEthernetMtu);
  device.addresses = addresses_beside(host, device);
}

/// Null unless an earlier device has this name and can be an underlay.
const DeviceSettings* find_underlay(const Draft& draft, const std::string& name) {
  const std::vector<DeviceSettings>& earlier = draft.config.dataplane.devices;
  const auto found = std::ranges::find(earlier, name, &DeviceSettings::name);
  return found != earlier.end() && !found->overlay ? &*found : nullptr;
}

/// Refuses keys that exclude each other, and a key without another that it needs.
void check_combinations(const Value& table) {
  const auto exclude = [&](std::string_view first, std::string_view second, std::string_view why) {
    if (!table[first] || !table[second]) return;
    table.needed(second).fail(fmt::format("{}; remove `{}` or `{}`", why, first, second));
  };
  exclude("interface", "dpdk", "a device has one link");
  exclude("interface", "vxlan", "a device has one link");
  exclude("dpdk", "vxlan", "a device has one link");
  exclude("interface", "mac", "a device on an interface has that interface's MAC");
  exclude("interface", "tap", "the kernel already sees an interface's traffic");
  exclude("interface", "netdev", "a device on an interface has that as its netdev");
  exclude("tap", "netdev", "the tap is the device's netdev");
  if (table["priority"] && !table["vlan"]) {
    table.needed("priority").fail("a priority travels in the VLAN tag; add `vlan`");
  }
  if (table["interface"] && table["vlan"] && !table["addresses"]) {
    table.needed("vlan").fail("a VLAN needs addresses of its own; add `addresses`");
  }
}

void check_distinct(const DeviceSettings& device, const Value& table, const DeviceSettings& other) {
  const auto clash = [&](std::string_view key, const std::string& value) {
    const Value culprit = table[key].value_or(table);
    const std::string way_out =
        culprit.origin().is_file()
            ? fmt::format("set another in `{}`", key)
            : fmt::format("give each device its own, with --set device.NAME.{}=...", key);
    culprit.fail(
        fmt::format("{} is taken by the earlier device {}; {}", value, other.name, way_out));
  };
  const auto check = [&](std::string_view key, const std::string& own, const std::string& others) {
    if (!own.empty() && own == others) clash(key, own);
  };
  if (device.name == other.name) clash("name", "this name");
  check("interface", device.interface, other.interface);
  check("dpdk", device.dpdk.substr(0, device.dpdk.find(',')),
        other.dpdk.substr(0, other.dpdk.find(',')));
  check("tap", device.tap, other.tap);
  if (device.overlay && other.overlay && device.overlay->underlay == other.overlay->underlay &&
      device.overlay->vni == other.overlay->vni) {
    clash("vxlan", fmt::format("VNI {}", device.overlay->vni));
  }
  if (!device.is_on_switch() || !other.is_on_switch()) return;
  for (const Address& address : device.addresses) {
    if (has_address(other.addresses, address.ip)) clash("addresses", address.ip.to_string());
  }
  if (device.mac == other.mac) clash("mac", device.mac.to_string());
}

/// To rdma_cm, the devices behind one socket are one host, where an address means one device.
void check_tenants_apart(const Value& table, const DeviceSettings& device, const Config& config) {
  for (const DeviceSettings& other : config.dataplane.devices) {
    if ((!device.overlay && !other.overlay) ||
        config.socket_of(device.name) != config.socket_of(other.name)) {
      continue;
    }
    for (const Address& address : device.addresses) {
      if (!has_address(other.addresses, address.ip)) continue;
      table.fail(
          fmt::format("{} has {} too, and rdma_cm could not tell the two apart; give one of "
                      "them a `socket` of its own",
                      other.name, address.ip.to_string()));
    }
  }
}

/// A program opens a device by its name among those of the socket.
void check_verbs_name(const Value& table, const DeviceSettings& device, const Config& config) {
  for (const DeviceSettings& other : config.dataplane.devices) {
    if (device.name_for_programs() != other.name_for_programs() ||
        config.socket_of(device.name) != config.socket_of(other.name)) {
      continue;
    }
    table["verbs_name"].value_or(table).fail(
        fmt::format("programs on this socket already know {} as {}; set another `verbs_name`",
                    other.name, other.name_for_programs()));
  }
}

}  // namespace

std::string default_device_name(size_t position) { return fmt::format("urnic{}", position); }

void read_device(const Keys& keys, const Value& table, Draft& draft) {
  Config& config = draft.config;
  const size_t position = config.dataplane.devices.size();
  DeviceSettings& device = draft.device = {.name = default_device_name(position)};
  draft.written = {};
  draft.overlay = {};
  draft.rules = {};
  draft.max_mtu = kMaxEthernetMtu;

  check_members(keys, table);
  check_combinations(table);
  if (config.dataplane.fabric) {
    // The names decide a default, so they are read ahead of the other keys.
    if (const auto name = table["name"]) find_key(keys, "device.name")->type.read(*name);
    if (const auto vxlan = table["vxlan"]) {
      if (const auto underlay = (*vxlan)["underlay"])
        find_key(keys, "device.vxlan.underlay")->type.read(*underlay);
    }
    take_link_rate(device, draft.overlay.underlay.empty() ? device.name : draft.overlay.underlay,
                   *config.dataplane.fabric);
  }
  read_members(keys, table);
  draft.rules.check();
  if (device.mac == wire::MacAddress{} && device.interface.empty() && device.dpdk.empty()) {
    device.mac = derive_mac(device.addresses, position);
  }
  device.routes = draft.written.routes;
  for (const wire::IpAddress& gateway : draft.written.gateways) {
    const auto anywhere = gateway.is_ipv4() ? wire::IpAddress::from_ipv4({}) : wire::IpAddress{};
    device.routes.push_back({{anywhere, 0}, gateway});
  }

  for (const DeviceSettings& other : config.dataplane.devices) check_distinct(device, table, other);
  config.written[device.name] = draft.written;
  check_tenants_apart(table, device, config);
  check_verbs_name(table, device, config);
  config.flows[device.name] = std::move(draft.rules);
  config.dataplane.devices.push_back(device);
}

Type kernel_link(Draft& draft) {
  DeviceSettings& device = draft.device;
  return text(device.interface, "an interface name").then([&](const Value& value) {
    device.follows_addresses = !draft.written.addresses;
    value.blame([&] { take_from_interface(device, draft.lookup(device.interface)); });
    draft.max_mtu = device.mtu;
  });
}

Type dpdk_link(DeviceSettings& device) {
  return text(device.dpdk, "DPDK device arguments such as 0000:03:00.0").then([&](const Value&) {
    device.mtu = 0;
  });
}

Type overlay_link(Draft& draft) {
  return table_type().then([&draft](const Value& table) {
    constexpr uint16_t kUsualDriverMtu = 1500;
    DeviceSettings& device = draft.device;
    device.overlay = draft.overlay;
    const uint16_t outer = find_underlay(draft, draft.overlay.underlay)->mtu;
    draft.max_mtu = device.mtu =
        (outer != 0 ? outer : kUsualDriverMtu) - draft.overlay.overhead() - (device.vlan ? 4 : 0);
    if (device.mtu < kMinEthernetMtu) {
      table.fail(fmt::format("the underlay's MTU of {} leaves too little room; raise it", outer));
    }
  });
}

Type underlay_name(Draft& draft) {
  return text(draft.overlay.underlay,
              "the name of an earlier device that is not itself in a VXLAN segment",
              [&draft](const std::string& name) { return find_underlay(draft, name) != nullptr; });
}

Type remote_endpoints(Draft& draft) {
  std::vector<wire::IpAddress>& remotes = draft.overlay.remotes;
  const auto read_item = [&](const Value& item) {
    const auto remote = read_peer_address(item, *find_underlay(draft, draft.overlay.underlay));
    if (!remotes.empty() && remote.is_ipv4() != remotes.front().is_ipv4()) {
      item.expected("an address of the same IP version as the first");
    }
    return remote;
  };
  return list(remotes, kMaxRemotes, R"(addresses such as ["192.0.2.2"])", read_item, show_ip)
      .then([&](const Value& value) {
        if (remotes.empty()) value.fail("expected at least one endpoint's address");
      });
}

Type ethernet_mtu(Draft& draft) {
  uint16_t& mtu = draft.device.mtu;
  Type type = integer(mtu, kMinEthernetMtu, kMaxEthernetMtu);
  type.read = [&](const Value& value) { mtu = value.integer(kMinEthernetMtu, draft.max_mtu); };
  return type.shown_if([&] { return mtu != 0; });
}

Type line_rate(transport::CongestionSettings& congestion) {
  return number(congestion.line_rate_gbps, kLeastRateGbps, 1600).then([&](const Value&) {
    congestion.min_rate_gbps = std::min(congestion.min_rate_gbps, congestion.line_rate_gbps);
  });
}

Type minimum_rate(transport::CongestionSettings& congestion) {
  const auto read = [&congestion](const Value& value) {
    congestion.min_rate_gbps = value.number(kLeastRateGbps, congestion.line_rate_gbps);
  };
  return {.values = fmt::format("a number from {} to the line rate", kLeastRateGbps),
          .read = read,
          .show = [&congestion] { return fmt::format("{}", congestion.min_rate_gbps); }};
}

Type rule_file(Draft& draft) {
  Type type = text(draft.written.flow_file, "a path");
  type.read = [&draft](const Value& value) {
    const std::string path = value.path();
    if (!draft.rule_files.contains(path)) {
      draft.rule_files[path] = value.blame([&] { return read_rule_file(path); });
    }
    draft.rules.add_file(draft.rule_files[path], path);
    draft.written.flow_file = std::filesystem::absolute(path);
  };
  return type;
}

Type rule_list(Draft& draft) {
  const auto read_item = [&draft](const Value& item) {
    draft.rules.add_rule(item.text("a rule"), item.origin().to_string());
    return item.text("a rule");
  };
  return list(draft.written.flows, steering::FlowTable::kMaxRules,
              R"(rules such as ["udp.dport=53 actions=drop"])", read_item, toml_string,
              Shape::kRuleList);
}

}  // namespace urnic::config
