#include "provider/process/standby.h"

#include <sys/socket.h>

#include <cstring>

#include "abi/process_commands.h"
#include "abi/socket.h"
#include "provider/process/kept_fd.h"

namespace urnic::provider {
namespace {

constinit KeptFd standby_connection;
/// The address of the daemon's socket, for which the standby connection stands in.
constinit sockaddr_un standby_address{};

long connect_standby() {
  const std::string_view path = abi::socket_path_in_environment();
  if (path.size() >= sizeof(standby_address.sun_path)) return -1;
  standby_address = {.sun_family = AF_UNIX};
  path.copy(standby_address.sun_path, path.size());

  const long fd = bare_call(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) return fd;
  const auto connects_to = [&](const sockaddr_un& address) {
    return bare_call(SYS_connect, fd, &address, sizeof(address)) == 0;
  };
  const std::optional<sockaddr_un> keyed = abi::keyed_address(path);
  const int on = 1;
  if ((connects_to(standby_address) || (keyed && connects_to(*keyed))) &&
      bare_call(SYS_setsockopt, fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) == 0 &&
      bare_call(SYS_sendto, fd, &abi::kStandbyMarker, 1, MSG_NOSIGNAL) == 1 &&
      bare_call(SYS_fcntl, fd, F_SETFL, 0) == 0) {
    return fd;
  }
  bare_call(SYS_close, fd);
  return -1;
}

/// Empty if the daemon has gone.
abi::Fd connect_through(int standby) {
  std::array<int, 2> ends{};
  abi::checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()),
               "cannot create a socket");
  abi::Fd own_end(ends[0]);
  const abi::Fd daemons_end(ends[1]);
  const abi::Fd copy(static_cast<int>(bare_call(SYS_fcntl, standby, F_DUPFD_CLOEXEC, 0)));
  try {
    abi::send_all(copy, {&abi::kStandbyMarker, 1}, {&ends[1], 1});
  } catch (const abi::Error&) {
    return {};
  }
  return own_end;
}

}  // namespace

void keep_standby_connection() { standby_connection.keep(connect_standby); }

abi::Fd reach_daemon(const std::string& socket_path) {
  try {
    return abi::connect_to(socket_path);
  } catch (const abi::Error&) {
    const int standby = standby_connection.get();
    if (standby < 0 || socket_path != standby_address.sun_path) throw;
    abi::Fd connection = connect_through(standby);
    if (!connection) throw;
    return connection;
  }
}

}  // namespace urnic::provider
