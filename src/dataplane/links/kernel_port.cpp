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

class KernelPort : public Ethdev {
 public:
  KernelPort(const Probed& port, const Mempool& pool, const config::DeviceSettings& settings)
      : Ethdev(port, pool,
               {.promiscuous =
                    (flags_of(port.wake_fds.at(0), settings.interface) & IFF_PROMISC) != 0}),
        interface_(settings.interface),
        socket_(port.wake_fds.at(0)),
        silencers_{hold_udp_port(interface_, AF_INET6, wire::kRocePort),
                   hold_udp_port(interface_, AF_INET, wire::kRocePort)} {
    if (!silencers_.back()) {
      spdlog::warn("{}; is rxe loaded?",
                   abi::system_error("cannot hold UDP port 4791 on " + interface_).what());
    }
    traits_.interface_index = ::if_nametoindex(interface_.c_str());
    const int on = 1;
    ::setsockopt(socket_, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof(on));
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
    tpacket_stats stats{};
    socklen_t size = sizeof(stats);
    ::getsockopt(socket_, SOL_PACKET, PACKET_STATISTICS, &stats, &size);
    return stats.tp_drops;
  }

 private:
  std::string interface_;
  int socket_;  ///< the driver's
  std::array<abi::Fd, 2> silencers_;
};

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
                                       unsigned packet_rings_left) {
  const std::string what = fmt::format("cannot open {} for {}", settings.interface, settings.name);
  const std::string advice = "; it takes root, or CAP_NET_RAW and CAP_NET_ADMIN";
  if (!abi::Fd(::socket(AF_PACKET, SOCK_RAW, 0))) {
    const abi::Error error = abi::system_error(what);
    throw abi::Error(error.code(), error.what() + advice);
  }

  try {
    // Without the bypass, frames pass the interface's qdisc and show in tcpdump.
    const std::string arguments = fmt::format(
        "net_af_packet_{},iface={},{},qdisc_bypass=0", rte_eth_dev_count_total(),
        settings.interface, packet_ring_arguments(settings, pool.frame_bytes(), packet_rings_left));
    return std::make_unique<KernelPort>(Ethdev::probe(arguments), pool, settings);
  } catch (const abi::Error& error) {
    throw abi::Error(error.code(),
                     what + ": " + error.what() + (error.code() == EPERM ? advice : ""));
  }
}

}  // namespace urnic::dataplane
