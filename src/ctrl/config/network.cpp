#include "ctrl/config/network.h"

#include <charconv>

#include "ctrl/host_interface.h"

namespace urnic::ctrl {
namespace {

using dataplane::Address;
using dataplane::DeviceSettings;
using dataplane::Route;

constexpr size_t kMaxRoutes = 1024;
constexpr size_t kMaxStaticNeighbours = 4096;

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
  table.check_table({"to", "via"});
  Route route{.network = read_prefixed(table.needed("to"))};
  if (const auto via = table["via"]) {
    route.gateway = read_gateway(*via, device);
    if (route.gateway->is_ipv4() != route.network.ip.is_ipv4()) {
      via->expected("an address of the same IP version as `to`");
    }
  }
  return route;
}

}  // namespace

wire::MacAddress read_mac(const Value& value) {
  constexpr std::string_view kWhat = "a unicast MAC address such as 02:00:00:00:00:01";
  const auto mac = wire::MacAddress::parse(value.text(kWhat));
  if (!mac || mac->is_group() || *mac == wire::MacAddress{}) value.expected(kWhat);
  return *mac;
}

std::vector<Address> read_addresses(const Value& value) {
  std::vector<Address> addresses;
  for (const Value& item :
       value.list("a list such as [\"192.0.2.1/24\"]", dataplane::kMaxAddresses)) {
    const Address address = read_prefixed(item);
    if (!is_unicast(address.ip)) item.expected("a unicast address");
    if (has_address(addresses, address.ip)) {
      item.fail(fmt::format("{} is listed twice; remove one", address.ip.to_string()));
    }
    addresses.push_back(address);
  }
  return addresses;
}

wire::IpAddress read_peer_address(const Value& value, const DeviceSettings& device) {
  constexpr std::string_view kWhat = "a unicast address such as 192.0.2.1";
  const auto ip = wire::IpAddress::parse(value.text(kWhat));
  if (!ip || !is_unicast(*ip)) value.expected(kWhat);
  // Every device has a link-local address, listed or not.
  const auto same_family = [&](const Address& own) { return own.ip.is_ipv4() == ip->is_ipv4(); };
  if (!ip->is_link_local() && std::ranges::none_of(device.addresses, same_family)) {
    value.fail(fmt::format("{} has no {} address from which to reach {}; add one to `addresses`",
                           device.name, ip->is_ipv4() ? "IPv4" : "IPv6", ip->to_string()));
  }
  return *ip;
}

std::vector<Route> read_routes(const Value& table, const DeviceSettings& device) {
  std::vector<Route> routes;
  if (const auto list = table["routes"]) {
    for (const Value& item :
         list->list(R"(a list such as [{to = "10.0.0.0/8", via = "192.0.2.254"}])", kMaxRoutes)) {
      routes.push_back(read_route(item, device));
    }
  }
  if (const auto list = table["gateways"]) {
    std::optional<bool> earlier_is_ipv4;
    for (const Value& item : list->list(R"(a list such as ["192.0.2.254"])", 2)) {
      const wire::IpAddress gateway = read_gateway(item, device);
      if (std::exchange(earlier_is_ipv4, gateway.is_ipv4()) == gateway.is_ipv4()) {
        item.fail("there can be one default gateway for each IP version; use `routes` for more");
      }
      routes.push_back(
          {{gateway.is_ipv4() ? wire::IpAddress::from_ipv4({}) : wire::IpAddress{}, 0}, gateway});
    }
  }
  return routes;
}

std::vector<dataplane::StaticNeighbour> read_neighbours(const Value& value,
                                                        const DeviceSettings& device) {
  std::vector<dataplane::StaticNeighbour> neighbours;
  for (const Value& table :
       value.list(R"(a list such as [{address = "192.0.2.2", mac = "02:00:00:00:00:02"}])",
                  kMaxStaticNeighbours)) {
    table.check_table({"address", "mac"});
    const wire::IpAddress address = read_peer_address(table.needed("address"), device);
    if (std::ranges::count(neighbours, address, &dataplane::StaticNeighbour::address) != 0) {
      table.fail(fmt::format("{} is listed twice; remove one", address.to_string()));
    }
    neighbours.push_back({address, read_mac(table.needed("mac"))});
  }
  return neighbours;
}

}  // namespace urnic::ctrl
