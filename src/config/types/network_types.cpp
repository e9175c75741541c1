#include "config/types/network_types.h"

#include <charconv>

#include "config/host_interface.h"

namespace urnic::config {
namespace {

constexpr size_t kMaxRoutes = 1024;
constexpr size_t kMaxStaticNeighbours = 4096;
constexpr const char* kMacValues = "a unicast MAC address such as 02:00:00:00:00:01";
constexpr const char* kPeerValues = "a unicast address such as 192.0.2.1";
constexpr std::string_view kRouteExample = R"({ to = "10.0.0.0/8", via = "192.0.2.7" })";
constexpr std::string_view kNeighbourExample =
    R"({ address = "192.0.2.2", mac = "02:00:00:00:00:02" })";

bool is_unicast(const wire::IpAddress& ip) {
  return !ip.is_multicast() && !ip.is_unspecified() &&
         ip != wire::IpAddress::from_ipv4({255, 255, 255, 255});
}

Address read_prefixed(const Value& value) {
  constexpr std::string_view kWhat =
      "an address and prefix length such as 192.0.2.1/24 or 2001:db8::1/64";
  const std::string_view text = value.text(kWhat);
  const size_t slash = text.find('/');
  const auto ip = wire::IpAddress::parse(text.substr(0, slash));
  if (!ip || slash == std::string_view::npos) value.expected(kWhat);
  // The prefix length of ::ffff:a.b.c.d could be counted in either family.
  if (ip->is_ipv4() && text.find(':') != std::string_view::npos) value.expected(kWhat);

  uint8_t length = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + slash + 1, end, length);
  const int max_length = ip->is_ipv4() ? 32 : 128;
  if (parsed.ec != std::errc() || parsed.ptr != end || length > max_length) {
    value.expected(fmt::format("a prefix length from 0 to {}", max_length));
  }
  return {*ip, length};
}

wire::IpAddress read_gateway(const Value& value, const DeviceSettings& device) {
  const wire::IpAddress gateway = read_peer_address(value, device);
  const auto is_beside = [&](const Address& own) { return own.covers(gateway); };
  if (!gateway.is_link_local() && std::ranges::none_of(device.addresses, is_beside)) {
    value.fail(fmt::format("{} is in none of the networks of {}; a gateway must be on the link",
                           gateway.to_string(), device.name));
  }
  return gateway;
}

Route read_route(const Value& table, const DeviceSettings& device) {
  table.check_table(fmt::format("a route such as {}", kRouteExample), {"to", "via"});
  Route route{.network = read_prefixed(table.needed("to"))};
  if (const auto via = table["via"]) {
    route.gateway = read_gateway(*via, device);
    if (route.gateway->is_ipv4() != route.network.ip.is_ipv4()) {
      via->expected("an address of the same IP version as `to`");
    }
  }
  return route;
}

wire::MacAddress read_mac(const Value& value) {
  const auto mac = wire::MacAddress::parse(value.text(kMacValues));
  if (!mac || mac->is_group() || *mac == wire::MacAddress{}) value.expected(kMacValues);
  return *mac;
}

std::string show_prefixed(const Address& address) {
  return fmt::format("\"{}/{}\"", address.ip.to_string(), address.prefix_length);
}

}  // namespace

Type mac_address(wire::MacAddress& variable) {
  const auto show = [&variable] {
    return variable == wire::MacAddress{} ? std::nullopt : Shown(toml_string(variable.to_string()));
  };
  return {.values = kMacValues,
          .read = [&variable](const Value& value) { variable = read_mac(value); },
          .show = show};
}

Type own_addresses(std::optional<std::vector<Address>>& variable, DeviceSettings& device) {
  const auto read_item = [&device](const Value& item) {
    const Address address = read_prefixed(item);
    if (!is_unicast(address.ip)) item.expected("a unicast address");
    if (has_address(device.addresses, address.ip)) {
      item.fail(fmt::format("{} is listed twice; remove one", address.ip.to_string()));
    }
    return address;
  };
  Type type =
      list(device.addresses, kMaxAddresses,
           R"(addresses such as ["192.0.2.1/24", "2001:db8::1/64"])", read_item, show_prefixed);
  // On an interface, an empty list differs from none, and the device gets more than was written.
  type.show = [&variable] {
    return variable ? Shown(show_list(*variable, show_prefixed).value_or("[]")) : std::nullopt;
  };
  return type.then([&](const Value&) { variable = device.addresses; });
}

Type peer_address(std::optional<wire::IpAddress>& variable, const DeviceSettings& device) {
  return {.values = kPeerValues,
          .read = [&](const Value& value) { variable = read_peer_address(value, device); },
          .show = [&] { return variable ? Shown(show_ip(*variable)) : std::nullopt; }};
}

Type gateway_list(std::vector<wire::IpAddress>& variable, const DeviceSettings& device) {
  const auto read_item = [&](const Value& item) {
    const wire::IpAddress gateway = read_gateway(item, device);
    if (!variable.empty() && variable.front().is_ipv4() == gateway.is_ipv4()) {
      item.fail("there can be one default gateway for each IP version; use `routes` for more");
    }
    return gateway;
  };
  return list(variable, 2, R"(addresses such as ["192.0.2.254"])", read_item, show_ip);
}

Type route_list(std::vector<Route>& variable, const DeviceSettings& device) {
  const auto read_item = [&device](const Value& item) { return read_route(item, device); };
  const auto show_item = [](const Route& route) {
    return fmt::format("{{ to = {}{} }}", show_prefixed(route.network),
                       route.gateway ? ", via = " + show_ip(*route.gateway) : "");
  };
  return list(variable, kMaxRoutes, fmt::format("routes such as [{}]", kRouteExample), read_item,
              show_item);
}

Type neighbour_list(DeviceSettings& device) {
  const auto read_item = [&device](const Value& table) {
    table.check_table(fmt::format("a neighbour such as {}", kNeighbourExample), {"address", "mac"});
    const wire::IpAddress address = read_peer_address(table.needed("address"), device);
    if (std::ranges::count(device.neighbours, address, &StaticNeighbour::address) != 0) {
      table.fail(fmt::format("{} is listed twice; remove one", address.to_string()));
    }
    return StaticNeighbour{address, read_mac(table.needed("mac"))};
  };
  const auto show_item = [](const StaticNeighbour& neighbour) {
    return fmt::format(R"({{ address = {}, mac = "{}" }})", show_ip(neighbour.address),
                       neighbour.mac.to_string());
  };
  return list(device.neighbours, kMaxStaticNeighbours,
              fmt::format("neighbours such as [{}]", kNeighbourExample), read_item, show_item);
}

wire::IpAddress read_peer_address(const Value& value, const DeviceSettings& device) {
  const auto ip = wire::IpAddress::parse(value.text(kPeerValues));
  if (!ip || !is_unicast(*ip)) value.expected(kPeerValues);
  // Every device has a link-local address, listed or not.
  const auto same_family = [&](const Address& own) { return own.ip.is_ipv4() == ip->is_ipv4(); };
  if (!ip->is_link_local() && std::ranges::none_of(device.addresses, same_family)) {
    value.fail(fmt::format("{} has no {} address from which to reach {}; add one to `addresses`",
                           device.name, ip->is_ipv4() ? "IPv4" : "IPv6", ip->to_string()));
  }
  return *ip;
}

std::string show_ip(const wire::IpAddress& ip) { return toml_string(ip.to_string()); }

}  // namespace urnic::config
