#include "abi/socket.h"

#include <sys/socket.h>

#include <cstdlib>
#include <cstring>

#include "abi/process_limits.h"

namespace urnic::abi {
namespace {

constexpr size_t kMaxFds = 4;

struct alignas(cmsghdr) ControlBuffer {
  uint8_t bytes[CMSG_SPACE(kMaxFds * sizeof(int))];
};

void collect_fds(msghdr& message, std::vector<Fd>& fds) {
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr;
       part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(part) + at, sizeof(number));
      Fd fd(number);
      if (fds.size() < kMaxFds) fds.push_back(std::move(fd));
    }
  }
}

std::string advice_for_connecting(int code) {
  if (code == EACCES) {
    return "; run this as the daemon's user, or join the group that `group` names in [access] and "
           "log in again. Under `urnic run`, keep URNIC_SOCKET_KEY when changing user";
  }
  return std::string("; start urnicd, name its socket in ") + kSocketVariable +
         ", or use `urnic run`";
}

}  // namespace

std::string_view socket_path_in_environment() {
  const char* path = ::secure_getenv(kSocketVariable);
  return path != nullptr && *path != '\0' ? path : kDefaultSocketPath;
}

std::optional<sockaddr_un> keyed_address(std::string_view path) {
  const char* variable = ::secure_getenv(kSocketKeyVariable);
  const size_t last_slash = path.rfind('/');
  if (variable == nullptr || last_slash == std::string_view::npos) return std::nullopt;
  const std::string_view key(variable);
  const std::string_view parent = path.substr(0, path.substr(0, last_slash).rfind('/') + 1);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (parent.empty() || parent.size() + key.size() >= sizeof(address.sun_path)) return std::nullopt;
  key.copy(address.sun_path + parent.copy(address.sun_path, parent.size()), key.size());
  return address;
}

sockaddr_un socket_address(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path)) {
    throw Error(ENAMETOOLONG, "socket path '" + path + "' must be 1 to " +
                                  std::to_string(sizeof(address.sun_path) - 1) + " bytes long");
  }
  path.copy(address.sun_path, path.size());
  return address;
}

Fd connect_to(const std::string& path) {
  const sockaddr_un address = socket_address(path);
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) throw limit_error("cannot create a socket");
  const auto connects_to = [&](const sockaddr_un& target) {
    const auto* generic = reinterpret_cast<const sockaddr*>(&target);
    return TEMP_FAILURE_RETRY(::connect(socket.get(), generic, sizeof(target))) == 0;
  };
  if (connects_to(address)) return socket;
  const int code = errno;
  if (const auto keyed = keyed_address(path); code == EACCES && keyed && connects_to(*keyed)) {
    return socket;
  }
  throw Error(code, system_error("cannot reach urnicd at " + path, code).what() +
                        advice_for_connecting(code));
}

void send_all(const Fd& socket, std::span<const uint8_t> bytes, std::span<const int> fds) {
  if (fds.size() > kMaxFds) throw Error(EINVAL, "too many descriptors in one message");
  while (!bytes.empty()) {
    iovec range{const_cast<uint8_t*>(bytes.data()), bytes.size()};
    msghdr message{.msg_iov = &range, .msg_iovlen = 1};
    ControlBuffer control{};
    if (!fds.empty()) {
      message.msg_control = &control;
      message.msg_controllen = CMSG_SPACE(fds.size_bytes());
      cmsghdr* part = CMSG_FIRSTHDR(&message);
      part->cmsg_len = CMSG_LEN(fds.size_bytes());
      part->cmsg_level = SOL_SOCKET;
      part->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(part), fds.data(), fds.size_bytes());
    }
    const ssize_t sent = TEMP_FAILURE_RETRY(::sendmsg(socket.get(), &message, MSG_NOSIGNAL));
    bytes = bytes.subspan(checked(sent, "cannot write to the control socket"));
    fds = {};
  }
}

bool receive_all(const Fd& socket, std::span<uint8_t> bytes, std::vector<Fd>& fds, bool* lost_fds) {
  while (!bytes.empty()) {
    iovec range{bytes.data(), bytes.size()};
    ControlBuffer control{};
    msghdr message{.msg_iov = &range,
                   .msg_iovlen = 1,
                   .msg_control = &control,
                   .msg_controllen = sizeof(control)};
    const ssize_t got = TEMP_FAILURE_RETRY(::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC));
    if (got == 0 || (got < 0 && errno == ECONNRESET)) return false;
    bytes = bytes.subspan(checked(got, "cannot read from the control socket"));
    collect_fds(message, fds);
    if (lost_fds != nullptr && (message.msg_flags & MSG_CTRUNC) != 0) *lost_fds = true;
  }
  return true;
}

}  // namespace urnic::abi
