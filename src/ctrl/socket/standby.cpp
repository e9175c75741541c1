#include "ctrl/socket/standby.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <atomic>
#include <cstring>
#include <list>
#include <optional>
#include <thread>

namespace urnic::ctrl {
namespace {

/// More than one user is ever served, so that those past the limit can be told why.
constexpr size_t kMaxPassedConnections = 1280;

struct StandbyRequest {
  pid_t sender = -1;
  abi::Fd socket;
};

/// Nothing once the connection has ended.
std::optional<StandbyRequest> next_request(const abi::Fd& standby) {
  uint8_t marker = 0;
  iovec range{&marker, 1};
  // The kernel closes any descriptors that do not fit.
  alignas(cmsghdr) std::array<uint8_t, CMSG_SPACE(sizeof(ucred)) + CMSG_LEN(sizeof(int))> control{};
  msghdr message{.msg_iov = &range,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  if (TEMP_FAILURE_RETRY(::recvmsg(standby.get(), &message, MSG_CMSG_CLOEXEC)) != 1) return {};
  StandbyRequest request;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr;
       part = CMSG_NXTHDR(&message, part)) {
    // A pid is the first field of the credentials.
    int number = -1;
    std::memcpy(&number, CMSG_DATA(part), sizeof(number));
    if (part->cmsg_type == SCM_CREDENTIALS) request.sender = number;
    if (part->cmsg_type == SCM_RIGHTS) request.socket = abi::Fd(number);
  }
  return request;
}

/// A socket carries the identity of whoever made it, and a program may hold one of someone else's.
bool is_senders_own(const StandbyRequest& request) {
  ucred maker{};
  socklen_t size = sizeof(maker);
  return ::getsockopt(request.socket.get(), SOL_SOCKET, SO_PEERCRED, &maker, &size) == 0 &&
         maker.uid != static_cast<uid_t>(-1) && maker.pid == request.sender;
}

class PassedConnection {
 public:
  PassedConnection(abi::Fd socket, const std::function<void(const abi::Fd&)>& serve)
      : socket_(std::move(socket)), thread_([this, &serve] { run(serve); }) {}
  PassedConnection(const PassedConnection&) = delete;
  PassedConnection& operator=(const PassedConnection&) = delete;
  ~PassedConnection() { ::shutdown(socket_.get(), SHUT_RDWR); }

  [[nodiscard]] bool is_finished() const { return is_finished_; }

 private:
  void run(const std::function<void(const abi::Fd&)>& serve) {
    try {
      serve(socket_);
    } catch (const std::exception& error) {
      spdlog::debug("a connection ended: {}", error.what());
    }
    // The program waits for this, and the socket is closed only at the next request.
    ::shutdown(socket_.get(), SHUT_RDWR);
    is_finished_ = true;
  }

  abi::Fd socket_;
  std::atomic<bool> is_finished_ = false;
  std::jthread thread_;
};

}  // namespace

void serve_standby(const abi::Fd& standby, const std::function<void(const abi::Fd&)>& serve) {
  const int on = 1;
  abi::checked(::setsockopt(standby.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)),
               "cannot identify the senders on a standby connection");
  std::list<PassedConnection> connections;
  while (std::optional<StandbyRequest> request = next_request(standby)) {
    connections.remove_if([](const PassedConnection& one) { return one.is_finished(); });
    if (is_senders_own(*request) && connections.size() < kMaxPassedConnections) {
      connections.emplace_back(std::move(request->socket), serve);
    }
  }
}

}  // namespace urnic::ctrl
