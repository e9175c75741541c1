// Ownership and error handling for libnl's objects.
#pragma once

#include <fmt/format.h>
#include <netlink/addr.h>
#include <netlink/netlink.h>

#include <memory>
#include <span>
#include <string>

#include "abi/error.h"
#include "wire/address.h"

namespace urnic::config {

template <typename Object>
using NetlinkPtr = std::unique_ptr<Object, void (*)(Object*)>;

/// Throws abi::Error if `result` is one of libnl's errors.
inline void check_netlink(int result, const std::string& what) {
  if (result < 0) throw abi::Error(EIO, fmt::format("{}: {}", what, nl_geterror(result)));
}

/// Opens a routing socket in the calling thread's network namespace.
inline NetlinkPtr<nl_sock> open_netlink() {
  NetlinkPtr<nl_sock> socket(nl_socket_alloc(), nl_socket_free);
  check_netlink(socket ? nl_connect(socket.get(), NETLINK_ROUTE) : -NLE_NOMEM,
                "cannot open netlink");
  return socket;
}

inline NetlinkPtr<nl_addr> netlink_address(const wire::MacAddress& mac) {
  return {nl_addr_build(AF_LLC, &mac, sizeof(mac)), nl_addr_put};
}

inline NetlinkPtr<nl_addr> netlink_address(const wire::IpAddress& ip) {
  const std::span bytes = std::span(ip.bytes).last(ip.is_ipv4() ? 4 : 16);
  return {nl_addr_build(ip.is_ipv4() ? AF_INET : AF_INET6, bytes.data(), bytes.size()),
          nl_addr_put};
}

}  // namespace urnic::config
