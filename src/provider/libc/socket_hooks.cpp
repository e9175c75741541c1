// The C library's calls on sockets. They make and use the emulated netlink socket, and fail on the
// other emulated files, which are no sockets to the program. Any other descriptor goes straight on.

#include <linux/netlink.h>

#include <cstring>

#include "provider/files/descriptor_table.h"
#include "provider/libc/hook.h"
#include "provider/netlink/netlink_socket.h"
#include "provider/threads/wait.h"
#include "provider/verbs/dispatch/api.h"

namespace urnic::provider {
namespace {

/// Answers with `ours(socket)` or `theirs()`.
template <typename Ours, typename Theirs>
auto on_socket(int fd, const Ours& ours, const Theirs& theirs) -> decltype(theirs()) {
  const std::shared_ptr<EmulatedFile> file = find_file(fd);
  if (!file) return theirs();
  auto* socket = dynamic_cast<EmulatedSocket*>(file.get());
  return socket != nullptr ? ours(*socket) : fail_with(ENOTSOCK);
}

ssize_t send_message(EmulatedSocket& socket, int fd, const msghdr& message, int flags) {
  return size_or_minus_one("write", [&] { return socket.send(fd, message, flags); });
}

ssize_t receive_message(EmulatedSocket& socket, int fd, msghdr& message, int flags) {
  return size_or_minus_one("read", [&] { return socket.receive(fd, message, flags); });
}

ssize_t send_buffer(EmulatedSocket& socket, int fd, iovec buffer, int flags, void* to = nullptr,
                    socklen_t to_size = 0) {
  return send_message(socket, fd, {to, to_size, &buffer, 1}, flags);
}

ssize_t receive_buffer(EmulatedSocket& socket, int fd, iovec buffer, int flags,
                       void* from = nullptr, socklen_t* from_size = nullptr) {
  msghdr message{from, from_size != nullptr ? *from_size : 0, &buffer, 1};
  const ssize_t size = receive_message(socket, fd, message, flags);
  if (size >= 0 && from != nullptr && from_size != nullptr) *from_size = message.msg_namelen;
  return size;
}

}  // namespace

URNIC_HOOK(int, socket, (int domain, int type, int protocol)) {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
    if (const std::optional<int> fd = open_netlink_socket(type)) return *fd;
  }
  return next_socket()(domain, type, protocol);
}

// NOLINTBEGIN(bugprone-macro-parentheses): some arguments are types and parameter lists.

/// `answer` is the result for our `socket`.
#define URNIC_SOCKET_HOOK(Result, name, parameters, arguments, answer)       \
  URNIC_HOOK(Result, name, parameters) {                                     \
    return on_socket(                                                        \
        fd, [&]([[maybe_unused]] EmulatedSocket& socket) { return answer; }, \
        [&] { return next_##name() arguments; });                            \
  }

/// The same for a call that the real socket behind ours can answer.
#define URNIC_PLAIN_SOCKET_HOOK(name, parameters, arguments) \
  URNIC_SOCKET_HOOK(int, name, parameters, arguments, next_##name() arguments)

// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
URNIC_SOCKET_HOOK(ssize_t, send, (int fd, void* bytes, size_t size, int flags), (fd, bytes, size, flags), send_buffer(socket, fd, {bytes, size}, flags))
URNIC_SOCKET_HOOK(ssize_t, sendto, (int fd, void* bytes, size_t size, int flags, void* to, socklen_t to_size), (fd, bytes, size, flags, to, to_size), send_buffer(socket, fd, {bytes, size}, flags, to, to_size))
URNIC_SOCKET_HOOK(ssize_t, sendmsg, (int fd, const msghdr* message, int flags), (fd, message, flags), send_message(socket, fd, *message, flags))
URNIC_SOCKET_HOOK(ssize_t, recvmsg, (int fd, msghdr* message, int flags), (fd, message, flags), receive_message(socket, fd, *message, flags))
URNIC_SOCKET_HOOK(ssize_t, __recv_chk, (int fd, void* bytes, size_t size, size_t room, int flags), (fd, bytes, size, room, flags), receive_buffer(socket, fd, {bytes, std::min(size, room)}, flags))
URNIC_SOCKET_HOOK(ssize_t, __recvfrom_chk, (int fd, void* bytes, size_t size, size_t room, int flags, void* from, socklen_t* from_size), (fd, bytes, size, room, flags, from, from_size), receive_buffer(socket, fd, {bytes, std::min(size, room)}, flags, from, from_size))
URNIC_PLAIN_SOCKET_HOOK(getsockname, (int fd, void* address, socklen_t* size), (fd, address, size))
URNIC_PLAIN_SOCKET_HOOK(getpeername, (int fd, void* address, socklen_t* size), (fd, address, size))
URNIC_PLAIN_SOCKET_HOOK(setsockopt, (int fd, int level, int name, const void* value, socklen_t size), (fd, level, name, value, size))
URNIC_PLAIN_SOCKET_HOOK(shutdown, (int fd, int how), (fd, how))
// clang-format on

URNIC_HOOK(ssize_t, recv, (int fd, void* bytes, size_t size, int flags)) {
  return on_socket(
      fd, [&](EmulatedSocket& socket) { return receive_buffer(socket, fd, {bytes, size}, flags); },
      [&] {
        return wait_in(WaitKind::kReceive, {bytes_at(bytes, size)}, next_recv(), fd, bytes, size,
                       flags);
      });
}

URNIC_HOOK(ssize_t, recvfrom,
           (int fd, void* bytes, size_t size, int flags, void* from, socklen_t* from_size)) {
  return on_socket(
      fd,
      [&](EmulatedSocket& socket) {
        return receive_buffer(socket, fd, {bytes, size}, flags, from, from_size);
      },
      [&] {
        const WaitMemory memory{bytes_at(bytes, size), bytes_at(from, sizeof(sockaddr_storage)),
                                object_at(from_size)};
        return wait_in(WaitKind::kReceive, memory, next_recvfrom(), fd, bytes, size, flags, from,
                       from_size);
      });
}

URNIC_HOOK(int, getsockopt, (int fd, int level, int name, void* value, socklen_t* size)) {
  const auto theirs = [&] { return next_getsockopt()(fd, level, name, value, size); };
  const auto ours = [&](const EmulatedSocket& socket) {
    const int result = theirs();
    const int protocol = socket.protocol();
    if (result == 0 && level == SOL_SOCKET && name == SO_PROTOCOL)
      std::memcpy(value, &protocol, std::min<size_t>(*size, sizeof(protocol)));
    return result;
  };
  return on_socket(fd, ours, theirs);
}

ssize_t unhooked::recvmsg(int fd, msghdr* message, int flags) {
  const bool has_one_buffer =
      message->msg_iovlen == 1 && message->msg_name == nullptr && message->msg_control == nullptr;
  if (!has_one_buffer) return next_recvmsg()(fd, message, flags);
  const Range buffer = bytes_at(message->msg_iov->iov_base, message->msg_iov->iov_len);
  return wait_in(WaitKind::kReceive, {object_at(message), buffer}, next_recvmsg(), fd, message,
                 flags);
}

ssize_t unhooked::sendmsg(int fd, const msghdr* message, int flags) {
  return next_sendmsg()(fd, message, flags);
}

int unhooked::socket(int domain, int type, int protocol) {
  return next_socket()(domain, type, protocol);
}

}  // namespace urnic::provider
