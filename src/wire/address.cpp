#include "wire/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

namespace urnic::wire {

std::optional<MacAddress> MacAddress::parse(std::string_view text) {
  MacAddress mac{};
  if (text.size() != 3 * mac.bytes.size() - 1) return std::nullopt;
  for (size_t i = 0; i < mac.bytes.size(); ++i) {
    const char* pair = &text[3 * i];
    if (i > 0 && pair[-1] != ':' && pair[-1] != '-') return std::nullopt;
    if (std::from_chars(pair, pair + 2, mac.bytes[i], 16).ptr != pair + 2) return std::nullopt;
  }
  return mac;
}

std::array<uint8_t, 8> MacAddress::eui64() const {
  const auto first = static_cast<uint8_t>(bytes[0] ^ 2);
  return {first, bytes[1], bytes[2], 0xff, 0xfe, bytes[3], bytes[4], bytes[5]};
}

std::string MacAddress::to_string() const { return fmt::format("{:02x}", fmt::join(bytes, ":")); }

IpAddress IpAddress::link_local(const MacAddress& mac) {
  IpAddress address{{0xfe, 0x80}};
  std::ranges::copy(mac.eui64(), &address.bytes[8]);
  return address;
}

std::optional<IpAddress> IpAddress::parse(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return std::nullopt;
  const std::string terminated(text);
  if (Ipv4Bytes v4{}; inet_pton(AF_INET, terminated.c_str(), v4.data()) == 1) return from_ipv4(v4);
  if (IpAddress v6{}; inet_pton(AF_INET6, terminated.c_str(), v6.bytes.data()) == 1) return v6;
  return std::nullopt;
}

unsigned IpAddress::common_bits(const IpAddress& other) const {
  const auto [mine, theirs] = std::ranges::mismatch(bytes, other.bytes);
  const unsigned whole = 8 * (mine - bytes.begin());
  return mine == bytes.end() ? whole
                             : whole + std::countl_zero(static_cast<uint8_t>(*mine ^ *theirs));
}

MacAddress IpAddress::multicast_mac() const {
  if (!is_ipv4()) return {{0x33, 0x33, bytes[12], bytes[13], bytes[14], bytes[15]}};
  return {{0x01, 0x00, 0x5e, static_cast<uint8_t>(bytes[13] & 0x7f), bytes[14], bytes[15]}};
}

IpAddress IpAddress::solicited_node() const {
  return {{0xff, 0x02, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, bytes[13], bytes[14], bytes[15]}};
}

std::string IpAddress::to_string() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (is_ipv4()) return inet_ntop(AF_INET, &bytes[12], text.data(), text.size());
  return inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

}  // namespace urnic::wire
