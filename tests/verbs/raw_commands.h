// Requests to the daemon that do not go through the shim.
#pragma once

#include <sys/socket.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "abi/import_commands.h"
#include "abi/socket.h"
#include "fixture.h"

namespace urnic::verbs {

inline abi::Fd connect_to_daemon() { return abi::connect_to(abi::socket_path_from_environment()); }

/// The result of a request of the control protocol.
inline nlohmann::json ask_json(const nlohmann::json& request) {
  const abi::Fd socket = connect_to_daemon();
  const std::string line = request.dump() + '\n';
  abi::send_all(socket, Bytes(line.begin(), line.end()));
  std::string reply;
  for (char letter = 0; ::recv(socket.get(), &letter, 1, 0) == 1 && letter != '\n';)
    reply += letter;
  return nlohmann::json::parse(reply).at("result");
}

inline Bytes framed(abi::Op op, std::span<const uint8_t> body) {
  const abi::CommandHeader header{.op = op, .size = static_cast<uint16_t>(body.size())};
  Bytes message(abi::bytes_of(header).begin(), abi::bytes_of(header).end());
  message.insert(message.end(), body.begin(), body.end());
  return message;
}

/// Returns the daemon's errno, and fills in `reply` if that is 0.
template <typename Command>
int ask(const abi::Fd& socket, const Command& command, std::span<const int> fds = {},
        typename Command::Reply* reply = nullptr) {
  abi::send_all(socket, framed(Command::kOp, abi::bytes_of(command)), fds);
  abi::ReplyHeader header{};
  std::vector<abi::Fd> passed;
  if (!abi::receive_all(socket, abi::writable_bytes_of(header), passed)) must(EPIPE);
  Bytes body(header.size);
  abi::receive_all(socket, body, passed);
  if (header.error == 0 && reply != nullptr) std::memcpy(reply, body.data(), sizeof(*reply));
  return header.error;
}

/// The name to which the peer is bound, which on a host of a cluster is not the name that was used.
inline std::string peer_path_of(const abi::Fd& socket) {
  sockaddr_un peer{};
  socklen_t size = sizeof(peer);
  ::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &size);
  return peer.sun_path;
}

/// A copy of the shim's connection for the device, which is the one that knows its domain. Another
/// device may have a domain with the same handle.
inline abi::Fd connection_of(const Device& device) {
  const std::string daemons_path = peer_path_of(connect_to_daemon());
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    abi::Fd socket(::dup(std::stoi(entry.path().filename())));
    ibv_device_attr_ex attributes{};
    if (peer_path_of(socket) == daemons_path &&
        ask(socket, abi::QueryDevice{}, {}, &attributes) == 0 &&
        attributes.orig_attr.node_guid == ibv_get_device_guid(device.context->device) &&
        ask(socket, abi::ImportPd{device.pd->handle}) == 0) {
      return socket;
    }
  }
  throw std::runtime_error("the device has no connection to the daemon");
}

/// Sends a command past the shim's checks.
template <typename Command>
int ask(const Device& device, const Command& command, std::span<const int> fds = {},
        typename Command::Reply* reply = nullptr) {
  return ask(connection_of(device), command, fds, reply);
}

}  // namespace urnic::verbs
