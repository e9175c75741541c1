// The operator's side of the control socket: one line of JSON each way.
#pragma once

#include <chrono>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "abi/fd.h"

namespace urnic::cli {

/// Keeps members in the daemon's order.
using Json = nlohmann::ordered_json;

/// For the commands whose work grows with the number of flow rules.
inline constexpr std::chrono::seconds kWholeTableTimeout{120};
/// For the commands that wait on another machine, so that the daemon's own timeout comes first.
inline constexpr std::chrono::seconds kNetworkTimeout{60};

/// A request about that device, or about all if `device` is empty.
Json request_for(const std::string& command, const std::string& device);

/// Sends `request`, an object with a "command", and returns the reply's result. Throws abi::Error
/// if the daemon refuses it or does not answer within `timeout`.
Json ask_daemon(const std::string& socket, Json request,
                std::chrono::seconds timeout = std::chrono::seconds(10));

/// The same for a command whose reply is followed by a stream, which is left to be read.
abi::Fd open_stream(const std::string& socket, Json request);

/// Asks for every page of a listing, and calls `visit` with each item.
void for_each_item(const std::string& socket, Json request,
                   const std::function<void(const Json&)>& visit);

/// Whether an item of the result of `stats` is a device, and not a switch or a port.
bool is_device(const Json& item);
/// The fabric's times and ports in the result of `stats`, or null.
const Json* fabric_in(const Json& stats);

/// Throws abi::Error unless a daemon answers at `socket`.
void check_daemon(const std::string& socket);

}  // namespace urnic::cli
