// The control socket: where it is, and how bytes and descriptors cross it.
#pragma once

#include <sys/un.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "abi/fd.h"

namespace urnic::abi {

inline constexpr const char* kSocketVariable = "URNIC_SOCKET";
inline constexpr const char* kDefaultSocketPath = "/run/urnic/control.sock";

/// $URNIC_SOCKET, or else the default.
std::string socket_path_from_environment();

/// Throws if `path` is too long for a socket.
sockaddr_un socket_address(const std::string& path);
Fd connect_to(const std::string& path);

/// Sends all of `bytes`, with `fds` attached to the first.
void send_all(const Fd& socket, std::span<const uint8_t> bytes, std::span<const int> fds = {});

/// Fills `bytes` and adds the descriptors that came with them to `fds`. False if the peer closed.
bool receive_all(const Fd& socket, std::span<uint8_t> bytes, std::vector<Fd>& fds);

}  // namespace urnic::abi
