#include "cli/client/control_client.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>

#include "abi/socket.h"

namespace urnic::cli {
namespace {

constexpr int kProtocolVersion = 1;
constexpr size_t kMaxReplyBytes = size_t{256} << 20;

std::string receive_line(const abi::Fd& socket, const std::string& path,
                         std::chrono::seconds timeout) {
  const timeval limit{.tv_sec = timeout.count()};
  abi::checked(::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)),
               "cannot set a timeout on the control socket");
  std::string line;
  std::array<char, 16384> block{};
  while (!line.ends_with('\n') && line.size() < kMaxReplyBytes) {
    // What follows the line is left in the socket.
    const ssize_t got =
        TEMP_FAILURE_RETRY(::recv(socket.get(), block.data(), block.size(), MSG_PEEK));
    if (got < 0 && errno == EAGAIN) {
      throw abi::Error(
          ETIMEDOUT,
          fmt::format("urnicd at {} did not answer in {} s; check that it is not stopped", path,
                      timeout.count()));
    }
    if (got <= 0) {
      throw abi::Error(ECONNRESET,
                       fmt::format("urnicd at {} hung up without answering; see its log", path));
    }
    const size_t length = std::min<size_t>(
        std::find(block.begin(), block.begin() + got, '\n') - block.begin() + 1, got);
    line.append(block.data(), abi::checked(::recv(socket.get(), block.data(), length, 0),
                                           "cannot read the reply"));
  }
  return line;
}

Json ask_on(const abi::Fd& connection, const std::string& socket, Json request,
            std::chrono::seconds timeout) {
  request["version"] = kProtocolVersion;
  const std::string line = request.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  abi::send_all(connection, {reinterpret_cast<const uint8_t*>(line.data()), line.size()});

  try {
    Json reply = Json::parse(receive_line(connection, socket, timeout));
    if (!reply.at("ok").get<bool>()) {
      throw abi::Error(EREMOTEIO, reply.at("error").at("message").get<std::string>());
    }
    if (reply.at("version") == kProtocolVersion) return std::move(reply.at("result"));
  } catch (const Json::exception&) {
    // Reported below, as a reply of another version is.
  }
  throw abi::Error(EPROTO,
                   fmt::format("the reply from {} is not version {} of the control protocol; "
                               "use the urnic that was installed with that urnicd",
                               socket, kProtocolVersion));
}

}  // namespace

Json request_for(const std::string& command, const std::string& device) {
  Json request{{"command", command}};
  if (!device.empty()) request["device"] = device;
  return request;
}

Json ask_daemon(const std::string& socket, Json request, std::chrono::seconds timeout) {
  return ask_on(abi::connect_to(socket), socket, std::move(request), timeout);
}

abi::Fd open_stream(const std::string& socket, Json request) {
  abi::Fd connection = abi::connect_to(socket);
  ask_on(connection, socket, std::move(request), std::chrono::seconds(10));
  const timeval forever{};
  ::setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &forever, sizeof(forever));
  return connection;
}

void for_each_item(const std::string& socket, Json request,
                   const std::function<void(const Json&)>& visit) {
  do {
    const Json page = ask_daemon(socket, request);
    for (const Json& item : page.at("items")) visit(item);
    request["after"] = page.at("next");
  } while (!request["after"].is_null());
}

bool is_device(const Json& item) { return item.contains("lcores"); }

const Json* fabric_in(const Json& stats) {
  return !stats.empty() && stats.front().contains("fabric") ? &stats.front().at("fabric") : nullptr;
}

void check_daemon(const std::string& socket) { ask_daemon(socket, {{"command", "device.list"}}); }

}  // namespace urnic::cli
