#include "ctrl/socket/standby.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <atomic>
#include <cstring>
#include <list>
#include <optional>
#include <thread>

#include "abi/commands.h"
#include "abi/process_limits.h"

namespace urnic::ctrl {
namespace {

/// More than one user is ever served, so that those past the limit can be told why.
constexpr size_t kMaxPassedConnections = 1280;

struct StandbyRequest {
  pid_t sender = -1;
  abi::Fd socket;
  bool socket_was_lost = false;  ///< the daemon had no room for its descriptor
};

/// False once the connection has ended.
bool await_request(const abi::Fd& standby) {
  uint8_t marker = 0;
  return TEMP_FAILURE_RETRY(::recv(standby.get(), &marker, 1, MSG_PEEK)) == 1;
}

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
  request.socket_was_lost = !request.socket && (message.msg_flags & MSG_CTRUNC) != 0;
  return request;
}

/// A socket carries the identity of whoever made it, and a program may hold one of someone else's.
bool is_senders_own(const StandbyRequest& request) {
  ucred maker{};
  socklen_t size = sizeof(maker);
  return ::getsockopt(request.socket.get(), SOL_SOCKET, SO_PEERCRED, &maker, &size) == 0 &&
         maker.uid != static_cast<uid_t>(-1) && maker.pid == request.sender;
}

/// Answers the shim's first command before it comes. It never waits, since the program could have
/// filled the socket, and other processes may share the standby connection.
void refuse_passed(const abi::Fd& socket, const abi::Error& error) {
  const std::string_view reason = error.what();
  abi::ReplyHeader header{error.code(), static_cast<uint32_t>(reason.size())};
  std::array<iovec, 2> parts{
      {{&header, sizeof(header)}, {const_cast<char*>(reason.data()), reason.size()}}};
  const msghdr reply{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  ::sendmsg(socket.get(), &reply, MSG_DONTWAIT | MSG_NOSIGNAL);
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
  // The spare is closed to make room for a connection, which can then be told of the limit.
  const auto make_spare = [&] { return abi::Fd(::fcntl(standby.get(), F_DUPFD_CLOEXEC, 0)); };
  abi::Fd spare = make_spare();
  while (await_request(standby)) {
    connections.remove_if([](const PassedConnection& one) { return one.is_finished(); });
    spare = {};
    std::optional<StandbyRequest> request = next_request(standby);
    if (!request) return;
    spare = make_spare();
    if (request->socket_was_lost) {
      spdlog::warn("process {}: {}", request->sender,
                   abi::limit_error("cannot take another connection", EMFILE).what());
    } else if (is_senders_own(*request)) {
      if (!spare) {
        refuse_passed(request->socket, abi::limit_error("cannot take another connection", EMFILE));
      } else if (connections.size() >= kMaxPassedConnections) {
        refuse_passed(request->socket,
                      {EMFILE, fmt::format("urnicd takes at most {} connections through one "
                                           "standby connection; close devices that are not in use",
                                           kMaxPassedConnections)});
      } else {
        connections.emplace_back(std::move(request->socket), serve);
      }
    }
    request.reset();
    if (!spare) spare = make_spare();
  }
}

}  // namespace urnic::ctrl
