#include "cli/launch/run/loopback_subnet.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>

namespace urnic::cli {
namespace {

// 127.0.0.0/16 has the host's well-known addresses, and 127.255.0.0/16 the broadcast address.
constexpr unsigned kFirstSubnet = 0x0100;
constexpr unsigned kSubnetCount = 0xff00 - kFirstSubnet;

/// An abstract socket name is the lock. Like loopback addresses it belongs to the network
/// namespace, and the kernel frees it however this process ends.
bool claim(const abi::Fd& socket, unsigned subnet) {
  const std::string name = fmt::format("urnic-subnet-{:04x}", subnet);
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], name.size());
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  return ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) == 0;
}

}  // namespace

LoopbackSubnet::LoopbackSubnet()
    : claim_(abi::checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0),
                          "cannot create a socket")) {
  // Starting from the pid keeps a run clear of its predecessor's lingering TCP connections.
  const unsigned start = ::getpid();
  for (unsigned attempt = 0; attempt < kSubnetCount; ++attempt) {
    number_ = kFirstSubnet + (start + attempt) % kSubnetCount;
    if (claim(claim_, number_)) return;
    if (errno != EADDRINUSE) break;
  }
  throw abi::system_error("cannot reserve addresses in 127.0.0.0/8");
}

std::string LoopbackSubnet::ipv4(unsigned node) const {
  return fmt::format("127.{}.{}.{}", number_ >> 8, number_ & 0xff, node + 1);
}

std::string LoopbackSubnet::ipv6(unsigned node) const {
  return fmt::format("fd75:726e:6963:{:x}::{:x}", number_, node + 1);
}

}  // namespace urnic::cli
