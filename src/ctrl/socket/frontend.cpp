#include "ctrl/socket/frontend.h"

#include <poll.h>

#include "abi/process_commands.h"
#include "ctrl/json/session.h"
#include "ctrl/socket/standby.h"
#include "ctrl/verbs/server.h"

namespace urnic::ctrl {

namespace {

/// Answers the first request, in whichever protocol it comes.
void turn_away(const abi::Fd& connection, const abi::Error& error) {
  constexpr int kPatienceMs = 1000;
  pollfd request{connection.get(), POLLIN};
  std::array<uint8_t, 4096> bytes{};
  if (::poll(&request, 1, kPatienceMs) != 1 ||
      ::recv(connection.get(), bytes.data(), bytes.size(), 0) <= 0)
    return;
  if (bytes[0] != abi::kCommandMarker) return refuse_json(connection, error);
  refuse_verbs(connection, error);
}

}  // namespace

Frontend::Frontend(const std::string& path, const SocketFile& socket, const config::Config& config,
                   const Adapters& all, dataplane::ControlThread& control,
                   dataplane::Lcores& lcores)
    : access_(config.access),
      dma_(config.dataplane.dma),
      control_(control),
      lcores_(lcores),
      sysfs_(adapters_, control) {
  std::ranges::copy_if(all, std::back_inserter(adapters_), [&](const auto& adapter) {
    return config.socket_of(adapter->name()) == path;
  });
  listed_ = path == config.socket ? all : adapters_;
  operated_ = access_.operators_see_all ? all : listed_;
  control_.call([&] { cm_.emplace(adapters_); });
  listener_.emplace(
      socket,
      [this](const abi::Fd& connection) { serve(connection, Client::of(connection, access_)); },
      turn_away);
}

/// What the control thread can reach is taken down under its lock, once no connection is left to
/// use it.
Frontend::~Frontend() {
  listener_.reset();
  control_.call([&] { cm_.reset(); });
}

/// The first byte tells the shim from a script.
void Frontend::serve(const abi::Fd& connection, const Client& client) {
  std::shared_ptr<void> place;
  try {
    place = admissions_.admit(client);
  } catch (const abi::Error& error) {
    return turn_away(connection, error);
  }
  uint8_t first = 0;
  if (TEMP_FAILURE_RETRY(::recv(connection.get(), &first, 1, MSG_PEEK)) != 1) return;
  if (first == abi::kStandbyMarker) {
    return serve_standby(connection, [&](const abi::Fd& passed) { serve_passed(passed, client); });
  }
  if (first != abi::kCommandMarker) {
    return serve_json(connection, client, client.is_operator ? operated_ : listed_, control_);
  }
  serve_verbs(connection, client, {adapters_, control_, lcores_, *cm_, sysfs_, groups_, dma_});
}

/// The program has the rights of the user that it is now, and none that it lacked before.
void Frontend::serve_passed(const abi::Fd& connection, const Client& standby) {
  try {
    check_may_connect(connection, access_);
  } catch (const abi::Error& error) {
    return turn_away(connection, error);
  }
  Client client = Client::of(connection, access_);
  client.is_operator = client.is_operator && standby.is_operator;
  serve(connection, client);
}

}  // namespace urnic::ctrl
