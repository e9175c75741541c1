// The program's descriptor is a real netlink socket: of the RDMA protocol where the kernel has
// that, so that requests about its devices and its notifications pass untouched, and otherwise of
// the routing protocol.
//
// The daemon's answers wait in the shim. To make the socket readable meanwhile, the shim has the
// kernel acknowledge a message that does nothing. A read that finds this marker at the head of the
// socket gets the next answer in its place, and the marker is taken with the last.

#include "provider/netlink/netlink_socket.h"

#include <sys/syscall.h>

#include <cstring>
#include <deque>

#include "abi/netlink_commands.h"
#include "abi/socket.h"
#include "provider/daemon/connection.h"
#include "provider/daemon/guards.h"
#include "provider/files/descriptor_table.h"
#include "provider/netlink/kernel_netlink.h"
#include "provider/verbs/dispatch/api.h"

namespace urnic::provider {
namespace {

using Answerer = abi::NetlinkRequest::Answerer;

/// The kernel returns the port id of a request unchanged, and no socket has this one.
constexpr nlmsghdr kMarkerRequest{.nlmsg_len = sizeof(nlmsghdr),
                                  .nlmsg_type = NLMSG_NOOP,
                                  .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK,
                                  .nlmsg_pid = 0x75726e69};

struct Acknowledgement {
  nlmsghdr header;
  nlmsgerr body;

  [[nodiscard]] bool is_marker() const {
    return header.nlmsg_type == NLMSG_ERROR &&
           std::memcmp(&body.msg, &kMarkerRequest, sizeof(nlmsghdr)) == 0;
  }
};

std::vector<uint8_t> gather(const msghdr& message) {
  std::vector<uint8_t> bytes;
  for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) {
    const auto* start = static_cast<const uint8_t*>(part.iov_base);
    bytes.insert(bytes.end(), start, start + part.iov_len);
  }
  return bytes;
}

/// Fills in `message` as recvmsg() does for a datagram from the kernel.
size_t scatter(std::span<const uint8_t> datagram, msghdr& message, int flags) {
  size_t copied = 0;
  for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) {
    const size_t size = std::min(part.iov_len, datagram.size() - copied);
    if (size != 0) std::memcpy(part.iov_base, datagram.data() + copied, size);
    copied += size;
  }
  if (message.msg_name != nullptr) {
    const sockaddr_nl kernel{.nl_family = AF_NETLINK};
    std::memcpy(message.msg_name, &kernel, std::min<size_t>(message.msg_namelen, sizeof(kernel)));
    message.msg_namelen = sizeof(kernel);
  }
  message.msg_controllen = 0;
  message.msg_flags = copied < datagram.size() ? MSG_TRUNC : 0;
  return (flags & MSG_TRUNC) != 0 ? datagram.size() : copied;
}

bool is_for_the_kernel(const msghdr& message) {
  const auto* to = static_cast<const sockaddr_nl*>(message.msg_name);
  return to == nullptr || message.msg_namelen < sizeof(*to) ||
         (to->nl_pid == 0 && to->nl_groups == 0);
}

/// Binds the socket if it is not bound yet, as its first write would.
uint32_t port_id_of(int fd) {
  sockaddr_nl address{.nl_family = AF_NETLINK};
  socklen_t size = sizeof(address);
  ::syscall(SYS_getsockname, fd, &address, &size);
  if (address.nl_pid != 0) return address.nl_pid;
  abi::checked(::syscall(SYS_bind, fd, &address, size), "cannot bind a netlink socket");
  ::syscall(SYS_getsockname, fd, &address, &size);
  return address.nl_pid;
}

std::vector<NetlinkMessage> messages_in(const abi::Fd& file) {
  std::vector<uint8_t> bytes(
      abi::checked(::lseek(file.get(), 0, SEEK_END), "cannot read an answer"));
  abi::checked(::pread(file.get(), bytes.data(), bytes.size(), 0), "cannot read an answer");
  return split_messages(bytes);
}

class NetlinkSocket final : public EmulatedSocket {
 public:
  explicit NetlinkSocket(bool kernel_has_rdma) : kernel_has_rdma_(kernel_has_rdma) {}

  [[nodiscard]] int protocol() const override { return NETLINK_RDMA; }

  size_t send(int fd, const msghdr& message, int flags) override {
    if (!is_for_the_kernel(message))
      return abi::checked(unhooked::sendmsg(fd, &message, flags), "cannot write to netlink");
    const std::vector<uint8_t> bytes = gather(message);
    for (const NetlinkMessage& request : split_messages(bytes)) serve(fd, request);
    return bytes.size();
  }

  size_t receive(int fd, msghdr& message, int flags) override {
    for (;;) {
      abi::checked(unhooked::recv(fd, {}, MSG_PEEK | (flags & MSG_DONTWAIT)),
                   "nothing has arrived");
      const std::scoped_lock lock(mutex_);
      Acknowledgement head{};
      // Another thread may have taken it meanwhile.
      if (unhooked::recv(fd, abi::writable_bytes_of(head), MSG_PEEK | MSG_DONTWAIT) < 0) continue;
      if (head.is_marker() && !answers_.empty()) return take_answer(fd, message, flags);
      if (!head.is_marker() && kernel_has_rdma_) {
        return abi::checked(unhooked::recvmsg(fd, &message, flags | MSG_DONTWAIT),
                            "cannot read from netlink");
      }
      // It is a notification of the routing protocol, or another process's marker.
      unhooked::recv(fd, {}, MSG_DONTWAIT);
    }
  }

 private:
  void serve(int fd, const NetlinkMessage& request) {
    const uint32_t port_id = port_id_of(fd);
    std::vector<NetlinkMessage> answers;
    const Answerer answerer = ask_daemon(request, port_id, answers);
    if (answerer == Answerer::kKernel) return send_to_kernel(fd, request);
    if (answerer == Answerer::kBoth) {
      std::vector<NetlinkMessage> entries = dump_from_kernel(request);
      for (NetlinkMessage& entry : entries) header_of(entry).nlmsg_pid = port_id;
      answers.insert(answers.begin(), entries.begin(), entries.end());
    }
    if (answers.empty()) return;
    const std::scoped_lock lock(mutex_);
    if (answers_.empty()) send_to_kernel(fd, abi::bytes_of(kMarkerRequest));
    std::ranges::move(answers, std::back_inserter(answers_));
  }

  Answerer ask_daemon(const NetlinkMessage& request, uint32_t port_id,
                      std::vector<NetlinkMessage>& answers) const {
    abi::NetlinkRequest command{port_id, kernel_has_rdma_ ? 1U : 0U, ::getpid()};
    try {
      if (request.size() > command.message.size())
        throw abi::Error(EMSGSIZE, "the netlink request is longer than any that urnic serves");
      std::ranges::copy(request, command.message.begin());
      std::vector<abi::Fd> received;
      // A lasting connection would hold a descriptor that the program knows nothing of.
      const Answerer answerer =
          Connection(abi::socket_path_from_environment()).call(command, {}, &received).answerer;
      answers = messages_in(take_fd(received, 0));
      return answerer;
    } catch (const abi::Error& error) {
      // Without a daemon, only the kernel's devices are left.
      if (!kernel_has_rdma_ || error.code() == EMFILE) throw;
      return Answerer::kKernel;
    }
  }

  size_t take_answer(int fd, msghdr& message, int flags) {
    const size_t size = scatter(answers_.front(), message, flags);
    if ((flags & MSG_PEEK) != 0) return size;
    answers_.pop_front();
    if (answers_.empty()) unhooked::recv(fd, {}, MSG_DONTWAIT);
    return size;
  }

  bool kernel_has_rdma_;
  std::mutex mutex_;
  std::deque<NetlinkMessage> answers_;
};

}  // namespace

std::optional<int> open_netlink_socket(int type) {
  if (KernelView::is_active() || !daemon_is_there()) return std::nullopt;
  abi::Fd socket(unhooked::socket(AF_NETLINK, type, NETLINK_RDMA));
  const bool kernel_has_rdma = socket || errno != EPROTONOSUPPORT;
  if (!kernel_has_rdma) socket = abi::Fd(unhooked::socket(AF_NETLINK, type, NETLINK_ROUTE));
  int fd = -1;
  if (!socket) return fd;
  errno_of("open", [&] {
    fd = install_file({std::make_shared<NetlinkSocket>(kernel_has_rdma), std::move(socket)});
  });
  return fd;
}

}  // namespace urnic::provider
