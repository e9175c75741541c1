#include "ctrl/config/device.h"

#include <net/if.h>

#include "ctrl/config/network.h"

namespace urnic::ctrl {
namespace {

using dataplane::Address;
using dataplane::DeviceSettings;
using Devices = std::span<const DeviceSettings>;

constexpr size_t kMaxNameLength = 63;  // ibv_device::name, less its terminator
constexpr int64_t kMaxVlanId = 4094;
constexpr int64_t kMaxVni = 0xffffff;
constexpr size_t kMaxRemotes = 64;
/// In the order of transport::CongestionSettings::Algorithm.
constexpr std::array<std::string_view, 2> kAlgorithms{"off", "dcqcn"};

/// Bytes, and ibv_mtu.
constexpr Coded kPathMtus[] = {{256, 1}, {512, 2}, {1024, 3}, {2048, 4}, {4096, 5}};

std::string read_name(const Value& value) {
  const std::string what =
      fmt::format("a name of up to {} letters, digits, '_' and '-'", kMaxNameLength);
  const std::string& name = value.text(what);
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  if (name.size() > kMaxNameLength || !std::ranges::all_of(name, allowed)) value.expected(what);
  return name;
}

std::string read_interface_name(const Value& value) {
  // The kernel's own rule. It also keeps the name safe to use as a folder's.
  const std::string what = fmt::format("an interface name of up to {} characters", IFNAMSIZ - 1);
  const std::string& name = value.text(what);
  if (name.size() >= IFNAMSIZ || name == "." || name == ".." ||
      name.find_first_of("/: \t\n\v\f\r") != std::string::npos) {
    value.expected(what);
  }
  return name;
}

/// A locally administered address. It holds the first IPv4 address if there is one, so that it
/// does not change when devices are reordered.
wire::MacAddress derive_mac(const std::vector<Address>& addresses, size_t index) {
  for (const Address& address : addresses) {
    const wire::Ipv4Bytes v4 = address.ip.ipv4();
    if (address.ip.is_ipv4()) return {{0x02, 0x75, v4[0], v4[1], v4[2], v4[3]}};
  }
  return {{0x02, 0x76, 0, 0, 0, static_cast<uint8_t>(index + 1)}};
}

void attach_to_interface(DeviceSettings& device, const Value& table,
                         const InterfaceLookup& lookup) {
  const Value interface = *table["interface"];
  device.interface = interface.text("an interface name");
  if (const auto mac = table["mac"]) {
    mac->fail("a device on an interface has that interface's MAC; remove `mac` or `interface`");
  }
  device.follows_addresses = !table["addresses"];
  if (device.follows_addresses && device.vlan) {
    table["vlan"]->fail("a VLAN needs addresses of its own; add `addresses`");
  }
  interface.blame([&] { take_from_interface(device, lookup(device.interface)); });
}

/// Returns the underlay.
const DeviceSettings& attach_to_overlay(DeviceSettings& device, const Value& table,
                                        Devices earlier) {
  table.check_table({"underlay", "vni", "remotes"});
  const Value name = table.needed("underlay");
  dataplane::Overlay& overlay = device.overlay.emplace();
  overlay.underlay = name.text("a device's name");
  const auto underlay = std::ranges::find(earlier, overlay.underlay, &DeviceSettings::name);
  if (underlay == earlier.end() || underlay->overlay) {
    name.expected("the name of an earlier device that is not itself in a VXLAN segment");
  }
  overlay.vni = table.needed("vni").integer(0, kMaxVni);
  const Value remotes = table.needed("remotes");
  for (const Value& item : remotes.list(R"(a list such as ["192.0.2.2"])", kMaxRemotes)) {
    overlay.remotes.push_back(read_peer_address(item, *underlay));
    if (overlay.remotes.back().is_ipv4() != overlay.remotes.front().is_ipv4()) {
      item.expected("an address of the same IP version as the first");
    }
  }
  if (overlay.remotes.empty()) remotes.fail("expected at least one endpoint's address");
  return *underlay;
}

/// Gives the device its link, MAC and MTU.
void read_link(DeviceSettings& device, const Value& table, Devices earlier,
               const InterfaceLookup& lookup) {
  std::string_view chosen;
  for (const std::string_view key : {"interface", "dpdk", "vxlan"}) {
    if (!table[key]) continue;
    if (!chosen.empty()) {
      table[key]->fail(fmt::format("a device has one link; remove `{}` or `{}`", chosen, key));
    }
    chosen = key;
  }
  const auto mac = table["mac"];
  uint16_t max_mtu = dataplane::kMaxEthernetMtu;
  if (table["interface"]) {
    attach_to_interface(device, table, lookup);
    max_mtu = device.mtu;
  } else if (const auto arguments = table["dpdk"]) {
    device.dpdk = arguments->text("DPDK device arguments such as 0000:03:00.0 or net_memif0");
    device.mac = mac ? read_mac(*mac) : wire::MacAddress{};
    device.mtu = 0;
  } else {
    device.mac = mac ? read_mac(*mac) : derive_mac(device.addresses, earlier.size());
  }
  if (const auto vxlan = table["vxlan"]) {
    constexpr uint16_t kUsualDriverMtu = 1500;
    const uint16_t outer = attach_to_overlay(device, *vxlan, earlier).mtu;
    max_mtu = device.mtu =
        (outer != 0 ? outer : kUsualDriverMtu) - device.overlay->overhead() - (device.vlan ? 4 : 0);
    if (max_mtu < dataplane::kMinEthernetMtu) {
      vxlan->fail(fmt::format("the underlay's MTU of {} leaves too little room; raise it", outer));
    }
  }
  if (const auto mtu = table["mtu"]) device.mtu = mtu->integer(dataplane::kMinEthernetMtu, max_mtu);
}

void read_kernel_side(DeviceSettings& device, const Value& table) {
  if (const auto tap = table["tap"]) {
    if (!device.interface.empty()) {
      tap->fail("the kernel already sees an interface's traffic; remove `tap` or `interface`");
    }
    device.tap = read_interface_name(*tap);
    device.follows_addresses = true;
  }
  if (const auto netdev = table["netdev"]) {
    if (!device.interface.empty()) {
      netdev->fail(
          "a device on an interface has that as its netdev; remove `netdev` or `interface`");
    }
    if (!device.tap.empty()) netdev->fail("the tap is the device's netdev; remove `netdev`");
    device.netdev = read_interface_name(*netdev);
  }
}

mad::BroadcastGroup read_broadcast(const Value& table) {
  table.check_table({"service_level", "flow_label", "hop_limit", "traffic_class", "mtu", "rate",
                     "packet_lifetime"});
  mad::BroadcastGroup group;
  if (const auto level = table["service_level"]) group.service_level = level->integer(0, 15);
  if (const auto label = table["flow_label"]) group.flow_label = label->integer(0, 0xfffff);
  if (const auto hops = table["hop_limit"]) group.hop_limit = hops->integer(1, 255);
  if (const auto kind = table["traffic_class"]) group.traffic_class = kind->integer(0, 255);
  if (const auto mtu = table["mtu"]) group.mtu = mtu->code(kPathMtus, "bytes");
  if (const auto rate = table["rate"]) group.rate = rate->code(mad::kRates, "Gb/s");
  if (const auto life = table["packet_lifetime"]) group.packet_lifetime = life->integer(0, 31);
  return group;
}

transport::CongestionSettings read_congestion(const Value& table) {
  table.check_table({"algorithm", "line_rate", "min_rate", "cnp_interval", "cnp_dscp"});
  transport::CongestionSettings settings;
  if (const auto name = table["algorithm"]) {
    settings.algorithm = static_cast<decltype(settings.algorithm)>(name->choice(kAlgorithms));
  }
  if (const auto rate = table["line_rate"]) settings.line_rate_gbps = rate->number(0.01, 1600);
  if (const auto rate = table["min_rate"]) {
    settings.min_rate_gbps = rate->number(0.001, settings.line_rate_gbps);
  }
  if (const auto gap = table["cnp_interval"]) settings.cnp_interval_us = gap->integer(1, 100'000);
  if (const auto dscp = table["cnp_dscp"]) settings.cnp_dscp = dscp->integer(0, 63);
  return settings;
}

void check_distinct(const DeviceSettings& device, const Value& table, const DeviceSettings& other) {
  const auto clash = [&](std::string_view key, const std::string& value) {
    table[key].value_or(table).fail(fmt::format(
        "{} is taken by the earlier device {}; set another in `{}`", value, other.name, key));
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

}  // namespace

void take_from_interface(DeviceSettings& device, const HostInterface& host) {
  if (host.mtu < dataplane::kMinEthernetMtu) {
    throw abi::Error(EINVAL, fmt::format("interface '{}' has MTU {}; raise it to at least {}",
                                         device.interface, host.mtu, dataplane::kMinEthernetMtu));
  }
  const bool has_link_local = has_address(host.addresses, wire::IpAddress::link_local(host.mac));
  if (device.follows_addresses &&
      host.addresses.size() > dataplane::kMaxAddresses + (has_link_local ? 1 : 0)) {
    throw abi::Error(EINVAL, fmt::format("interface '{}' has more than {} addresses; choose some "
                                         "with `addresses` in a configuration file",
                                         device.interface, dataplane::kMaxAddresses));
  }
  device.mac = host.mac;
  device.mtu = std::min<unsigned>(host.mtu, dataplane::kMaxEthernetMtu);
  device.addresses = addresses_beside(host, device);
}

DeviceSettings read_device(const Value& table, Devices earlier, const InterfaceLookup& lookup) {
  table.check_table({"name",      "interface", "dpdk",       "vxlan", "mac",
                     "mtu",       "vlan",      "priority",   "dscp",  "addresses",
                     "gateways",  "routes",    "neighbours", "tap",   "netdev",
                     "socket",    "part_id",   "flow_file",  "flows", "administrator",
                     "broadcast", "congestion"});
  DeviceSettings device{.name = fmt::format("urnic{}", earlier.size())};
  if (const auto name = table["name"]) device.name = read_name(*name);
  if (const auto vlan = table["vlan"]) device.vlan = vlan->integer(1, kMaxVlanId);
  if (const auto priority = table["priority"]) {
    device.priority = priority->integer(0, 7);
    if (!device.vlan) priority->fail("a priority travels in the VLAN tag; add `vlan`");
  }
  if (const auto dscp = table["dscp"]) device.dscp = dscp->integer(0, 63);
  if (const auto part_id = table["part_id"]) device.part_id = part_id->integer(0, UINT32_MAX);
  if (const auto addresses = table["addresses"]) device.addresses = read_addresses(*addresses);
  read_link(device, table, earlier, lookup);
  read_kernel_side(device, table);
  device.routes = read_routes(table, device);
  if (const auto list = table["neighbours"]) device.neighbours = read_neighbours(*list, device);
  if (const auto ip = table["administrator"]) device.administrator = read_peer_address(*ip, device);
  if (const auto group = table["broadcast"]) device.broadcast = read_broadcast(*group);
  if (const auto control = table["congestion"]) device.congestion = read_congestion(*control);
  for (const DeviceSettings& other : earlier) check_distinct(device, table, other);
  return device;
}

}  // namespace urnic::ctrl
