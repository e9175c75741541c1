// The socket addresses of rdma_cm, and the header that carries them in a request's private data.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <vector>

#include "wire/address.h"
#include "wire/bytes.h"

namespace urnic::ctrl {

struct SocketAddress {
  sa_family_t family = AF_UNSPEC;
  wire::IpAddress ip{};
  uint16_t port = 0;
  uint32_t scope = 0;      ///< the interface of a link-local IPv6 address
  uint32_t flow_info = 0;  ///< an IPv6 or AF_IB address's traffic class and flow label
  // For AF_IB, whose `ip` is a GID, and whose port is the end of its service id.
  uint16_t pkey = 0;
  uint64_t service_id = 0;
  uint64_t service_mask = 0;

  /// Zero unless the family is AF_INET, AF_INET6 or AF_IB.
  static size_t size_of(sa_family_t family);
  /// Throws abi::Error unless it is of one of those families, or empty.
  static SocketAddress from_sockaddr(wire::Bytes bytes);
  static SocketAddress of(const wire::IpAddress& ip, uint16_t port = 0);
  static SocketAddress wildcard(sa_family_t family);
  /// Returns the size written.
  uint16_t to_sockaddr(void* storage) const;

  [[nodiscard]] bool is_wildcard() const { return ip.is_unspecified(); }
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_any() const { return is_wildcard() || is_loopback(); }
  [[nodiscard]] bool is_link_local() const { return family == AF_INET6 && ip.is_link_local(); }
  [[nodiscard]] std::string to_string() const;
};

struct Endpoints {
  SocketAddress source;
  SocketAddress destination;  ///< its port travels in the service id
};

inline constexpr size_t kIpHeaderBytes = 36;

std::vector<uint8_t> make_ip_header(const Endpoints& endpoints);
std::optional<Endpoints> read_ip_header(wire::Bytes private_data);

}  // namespace urnic::ctrl
