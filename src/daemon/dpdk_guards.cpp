// Functions that stand in for the C library's, where DPDK offers no other way to keep a memif peer
// from bringing the daemon down.

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "dataplane/dpdk/interrupt_gate.h"

namespace {

/// The daemon's own code always gives flags, and no other driver has such a socket.
bool is_memif_message(int fd, const msghdr& message, int flags) {
  int type = 0;
  socklen_t size = sizeof(type);
  return flags == 0 && message.msg_iovlen == 1 &&
         ::getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_SEQPACKET;
}

}  // namespace

/// If a memif client goes before it has been greeted, the driver closes the socket but goes on
/// watching it, and the EAL aborts. So the greeting seems to succeed, and the next read fails.
extern "C" [[gnu::visibility("default")]] ssize_t sendmsg(int fd, const msghdr* message,
                                                          int flags) {
  const ssize_t sent = ::syscall(SYS_sendmsg, fd, message, flags);
  const bool peer_has_gone = sent < 0 && (errno == EPIPE || errno == ECONNRESET);
  if (!peer_has_gone || !is_memif_message(fd, *message, flags)) return sent;
  return static_cast<ssize_t>(message->msg_iov->iov_len);
}

/// This is where DPDK's interrupt thread sleeps between one handler and the next.
extern "C" [[gnu::visibility("default")]] int epoll_wait(int epfd, epoll_event* events,
                                                         int maxevents, int timeout) {
  urnic::dataplane::release_gate_before_wait();
  const int ready = ::epoll_pwait(epfd, events, maxevents, timeout, nullptr);
  const int error = errno;
  urnic::dataplane::take_gate_after_wait();
  errno = error;
  return ready;
}
