#include "provider/netlink/kernel_netlink.h"

#include <rdma/rdma_netlink.h>

#include <cstdlib>
#include <cstring>

#include "abi/commands.h"
#include "abi/fd.h"
#include "abi/socket.h"
#include "provider/files/emulated_file.h"

namespace urnic::provider {

std::vector<NetlinkMessage> split_messages(std::span<const uint8_t> bytes) {
  std::vector<NetlinkMessage> messages;
  for (nlmsghdr header{}; bytes.size() >= sizeof(header);) {
    std::memcpy(&header, bytes.data(), sizeof(header));
    if (header.nlmsg_len < sizeof(header) || header.nlmsg_len > bytes.size()) break;
    messages.emplace_back(bytes.data(), bytes.data() + header.nlmsg_len);
    bytes = bytes.subspan(std::min<size_t>(NLMSG_ALIGN(header.nlmsg_len), bytes.size()));
  }
  return messages;
}

void send_to_kernel(int fd, std::span<const uint8_t> message) {
  sockaddr_nl kernel{.nl_family = AF_NETLINK};
  iovec part{const_cast<uint8_t*>(message.data()), message.size()};
  const msghdr datagram{&kernel, sizeof(kernel), &part, 1};
  abi::checked(unhooked::sendmsg(fd, &datagram, 0), "cannot write to netlink");
}

std::vector<NetlinkMessage> dump_from_kernel(std::span<const uint8_t> request) {
  if (std::getenv(abi::kClusterVariable) != nullptr) return {};
  const abi::Fd socket(unhooked::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA));
  std::vector<NetlinkMessage> entries;
  if (!socket) return entries;
  send_to_kernel(socket.get(), request);
  constexpr size_t kLargestDatagram = 32768;
  std::vector<uint8_t> datagram(kLargestDatagram);
  // The kernel writes each part of a dump during the call before, so there is nothing to wait for.
  for (ssize_t size = 0; (size = unhooked::recv(socket.get(), datagram, MSG_DONTWAIT)) > 0;) {
    for (NetlinkMessage& message : split_messages(std::span(datagram).first(size))) {
      if (header_of(message).nlmsg_type >= NLMSG_MIN_TYPE) entries.push_back(std::move(message));
    }
  }
  return entries;
}

bool kernel_has_rdma_devices() {
  const nlmsghdr request{.nlmsg_len = sizeof(nlmsghdr),
                         .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET),
                         .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP};
  return !dump_from_kernel(abi::bytes_of(request)).empty();
}

}  // namespace urnic::provider
