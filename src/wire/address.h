// MAC and IP addresses. An IP address is stored as its RoCEv2 GID, so one type serves both.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace urnic::wire {

struct MacAddress {
  std::array<uint8_t, 6> bytes;

  static constexpr MacAddress broadcast() { return {{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}}; }
  /// Reads six hexadecimal pairs joined by ':' or '-'.
  static std::optional<MacAddress> parse(std::string_view text);

  /// True for multicast and broadcast.
  [[nodiscard]] bool is_group() const { return (bytes[0] & 1) != 0; }
  /// The modified EUI-64, which is both the interface id of the link-local GID and the node GUID.
  [[nodiscard]] std::array<uint8_t, 8> eui64() const;
  [[nodiscard]] std::string to_string() const;

  // These comparisons are spelled out, since the library's would be a call for every packet.
  bool operator==(const MacAddress& other) const {
    return __builtin_memcmp(bytes.data(), other.bytes.data(), sizeof(bytes)) == 0;
  }
};

using Ipv4Bytes = std::array<uint8_t, 4>;

/// An IPv6 address, or an IPv4 one in the form ::ffff:a.b.c.d.
struct IpAddress {
  std::array<uint8_t, 16> bytes;

  static IpAddress from_ipv4(const Ipv4Bytes& v4) {
    // Built from whole words, so that the address can stay in registers.
    constexpr auto kMapped = std::bit_cast<uint32_t>(Ipv4Bytes{0, 0, 0xff, 0xff});
    return std::bit_cast<IpAddress>(
        std::array<uint32_t, 4>{0, 0, kMapped, std::bit_cast<uint32_t>(v4)});
  }
  static IpAddress from_gid(const uint8_t (&raw)[16]) { return {std::to_array(raw)}; }
  static IpAddress link_local(const MacAddress& mac);
  static std::optional<IpAddress> parse(std::string_view text);

  [[nodiscard]] bool is_ipv4() const {
    return std::memcmp(bytes.data(), "\0\0\0\0\0\0\0\0\0\0\xff\xff", 12) == 0;
  }
  [[nodiscard]] Ipv4Bytes ipv4() const { return {bytes[12], bytes[13], bytes[14], bytes[15]}; }
  [[nodiscard]] bool is_multicast() const {
    return is_ipv4() ? bytes[12] >> 4 == 0xe : bytes[0] == 0xff;
  }
  [[nodiscard]] bool is_unspecified() const {
    return is_ipv4() ? ipv4() == Ipv4Bytes{} : *this == IpAddress{};
  }
  [[nodiscard]] bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
  /// How many of the 128 leading bits the two have in common.
  [[nodiscard]] unsigned common_bits(const IpAddress& other) const;
  /// The Ethernet group address of this multicast address.
  [[nodiscard]] MacAddress multicast_mac() const;
  /// The IPv6 group to which neighbour solicitations for this address go.
  [[nodiscard]] IpAddress solicited_node() const;
  [[nodiscard]] std::string to_string() const;

  bool operator==(const IpAddress& other) const {
    return std::bit_cast<__uint128_t>(bytes) == std::bit_cast<__uint128_t>(other.bytes);
  }
};

}  // namespace urnic::wire

template <>
struct std::hash<urnic::wire::IpAddress> {
  size_t operator()(const urnic::wire::IpAddress& address) const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(address.bytes.data()), address.bytes.size()});
  }
};
