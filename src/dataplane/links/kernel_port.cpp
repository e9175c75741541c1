#include "dataplane/links/kernel_port.h"

#include <linux/filter.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/in.h>
#include <rte_ethdev.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "dataplane/links/ethdev.h"
#include "dataplane/links/packet_ring.h"
#include "wire/net_headers.h"

namespace urnic::dataplane {
namespace {

int flags_of(int socket, const std::string& interface) {
  ifreq request{};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  return ::ioctl(socket, SIOCGIFFLAGS, &request) == 0 ? request.ifr_flags : 0;
}

void ignore_outgoing(int socket, bool is_one_of_several) {
  const int on = 1;
  ::setsockopt(socket, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof(on));
  if (!is_one_of_several) return;
  // A socket in a fanout group gets outgoing frames in spite of that option.
  std::array<sock_filter, 4> filter{
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<uint32_t>(SKF_AD_OFF + SKF_AD_PKTTYPE)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PACKET_OUTGOING, 0, 1), BPF_STMT(BPF_RET | BPF_K, 0),
       BPF_STMT(BPF_RET | BPF_K, UINT32_MAX)}};
  const sock_fprog program{filter.size(), filter.data()};
  ::setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
}

class KernelPort : public Ethdev {
 public:
  KernelPort(const Probed& port, const Mempool& pool, const config::DeviceSettings& settings,
             LinkUsers users)
      : Ethdev(
            port, pool,
            {.promiscuous = (flags_of(port.wake_fds.at(0), settings.interface) & IFF_PROMISC) != 0,
             .users = users}),
        interface_(settings.interface),
        socket_(port.wake_fds.at(0)),
        sockets_(port.wake_fds),
        held_ports_{hold_udp_port(interface_, AF_INET6, wire::kRocePort),
                    hold_udp_port(interface_, AF_INET, wire::kRocePort)} {
    if (!held_ports_.back()) {
      spdlog::warn("{}; is rxe loaded?",
                   abi::system_error("cannot hold UDP port 4791 on " + interface_).what());
    }
    traits_.interface_index = ::if_nametoindex(interface_.c_str());
    for (const int socket : sockets_) ignore_outgoing(socket, sockets_.size() > 1);
    // These last as long as the socket, so the interface is left as it was found.
    packet_mreq membership{.mr_ifindex = static_cast<int>(traits_.interface_index),
                           .mr_type = PACKET_MR_ALLMULTI};
    ::setsockopt(socket_, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &membership, sizeof(membership));
    membership.mr_type = PACKET_MR_UNICAST;
    membership.mr_alen = settings.mac.bytes.size();
    std::ranges::copy(settings.mac.bytes, membership.mr_address);
    ::setsockopt(socket_, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &membership, sizeof(membership));
  }

  /// Asking for the flags of a name that has gone would make the kernel run modprobe and wait for
  /// it. And a new interface of the same name is not the one that the socket is bound to.
  bool is_up() override {
    ifreq request{};
    request.ifr_ifindex = static_cast<int>(traits_.interface_index);
    return ::ioctl(socket_, SIOCGIFNAME, &request) == 0 && request.ifr_name == interface_ &&
           (flags_of(socket_, interface_) & IFF_RUNNING) != 0;
  }

  uint64_t take_missed() override {
    uint64_t missed = 0;
    for (const int socket : sockets_) {
      tpacket_stats stats{};
      socklen_t size = sizeof(stats);
      ::getsockopt(socket, SOL_PACKET, PACKET_STATISTICS, &stats, &size);
      missed += stats.tp_drops;
    }
    return missed;
  }

 private:
  std::string interface_;
  int socket_;  ///< the first of the driver's
  std::vector<int> sockets_;
  std::array<abi::Fd, 2> held_ports_;
};

Ethdev::Probed probe_with_queues(const config::DeviceSettings& settings, const Mempool& pool,
                                 unsigned queues, unsigned packet_rings_left) {
  // Without the bypass, frames pass the interface's qdisc and show in tcpdump.
  return Ethdev::probe(
      fmt::format("net_af_packet_{},iface={},{},qpairs={},qdisc_bypass=0",
                  rte_eth_dev_count_total(), settings.interface,
                  packet_ring_arguments(settings, pool.frame_bytes(), packet_rings_left), queues));
}

Ethdev::Probed probe_interface(const config::DeviceSettings& settings, const Mempool& pool,
                               unsigned lcores, unsigned packet_rings_left) {
  // The driver has no more.
  constexpr unsigned kMostQueues = 16;
  const unsigned queues = std::min(lcores, kMostQueues);
  if (queues > 1 && can_lock_whole_packet_rings(pool.frame_bytes(), queues * packet_rings_left)) {
    try {
      return probe_with_queues(settings, pool, queues, packet_rings_left);
    } catch (const abi::Error& error) {
      // The driver makes up the number of the fanout group, and another process may have it.
      spdlog::info("{}: the interface gets one queue: {}", settings.name, error.what());
    }
  }
  return probe_with_queues(settings, pool, 1, packet_rings_left);
}

}  // namespace

abi::Fd hold_udp_port(const std::string& interface, int family, uint16_t port) {
  abi::Fd socket(::socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket) return socket;
  sock_filter discard = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog program{1, &discard};
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on));
  if (family == AF_INET6) {
    constexpr int kAcceptZeroChecksum = 102;  // UDP_NO_CHECK6_RX
    ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof(on));
    ::setsockopt(socket.get(), IPPROTO_UDP, kAcceptZeroChecksum, &on, sizeof(on));
  }
  // The family and the port are at the same places in both kinds of address.
  const sockaddr_in6 any{.sin6_family = static_cast<sa_family_t>(family), .sin6_port = htons(port)};
  if (::setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, interface.data(), interface.size()) !=
          0 ||
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&any), sizeof(any)) != 0) {
    return {};
  }
  return socket;
}

std::unique_ptr<Link> open_kernel_port(const config::DeviceSettings& settings, const Mempool& pool,
                                       LinkUsers users, unsigned packet_rings_left) {
  const std::string what = fmt::format("cannot open {} for {}", settings.interface, settings.name);
  const std::string advice = "; it takes root, or CAP_NET_RAW and CAP_NET_ADMIN";
  if (!abi::Fd(::socket(AF_PACKET, SOCK_RAW, 0))) {
    const abi::Error error = abi::system_error(what);
    throw abi::Error(error.code(), error.what() + advice);
  }

  try {
    return std::make_unique<KernelPort>(
        probe_interface(settings, pool, users.lcores, packet_rings_left), pool, settings, users);
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(),
                     what + ": " + error.what() + (error.code() == EPERM ? advice : ""));
  }
}

}  // namespace urnic::dataplane
