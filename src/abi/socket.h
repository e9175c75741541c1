// The control socket: where it is, and how bytes and descriptors cross it.
#pragma once

#include <sys/un.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "abi/fd.h"

namespace urnic::abi {

inline constexpr const char* kSocketVariable = "URNIC_SOCKET";
inline constexpr const char* kSocketKeyVariable = "URNIC_SOCKET_KEY";
/// It is set on the hosts of a cluster.
inline constexpr const char* kClusterVariable = "URNIC_CLUSTER";
inline constexpr const char* kDefaultSocketPath = "/run/urnic/control.sock";

/// $URNIC_SOCKET, or else the default.
std::string_view socket_path_in_environment();
inline std::string socket_path_from_environment() {
  return std::string(socket_path_in_environment());
}

/// Where `urnic run` has linked the socket at `path` for a command that changes user: beside the
/// socket's directory, under the name in $URNIC_SOCKET_KEY. It does not allocate.
std::optional<sockaddr_un> keyed_address(std::string_view path);

/// Throws if `path` is too long for a socket.
sockaddr_un socket_address(const std::string& path);
/// If this user may not use `path`, it tries the keyed address.
Fd connect_to(const std::string& path);

/// Sends all of `bytes`, with `fds` attached to the first.
void send_all(const Fd& socket, std::span<const uint8_t> bytes, std::span<const int> fds = {});

/// Fills `bytes` and adds the descriptors that came with them to `fds`. False if the peer closed.
/// Sets `*lost_fds` if the kernel dropped descriptors, as it does when this process has no room.
bool receive_all(const Fd& socket, std::span<uint8_t> bytes, std::vector<Fd>& fds,
                 bool* lost_fds = nullptr);

}  // namespace urnic::abi
