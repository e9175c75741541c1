#include "dataplane/netstack/tap.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

namespace urnic::dataplane {

Tap::Tap(const config::DeviceSettings& settings)
    : file_(::open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC)),
      frame_(settings.mtu + sizeof(wire::EthernetHeader)) {
  ifreq request{};
  settings.tap.copy(request.ifr_name, IFNAMSIZ - 1);
  const auto check = [&](bool succeeded) {
    if (succeeded) return;
    const abi::Error error = abi::system_error(
        fmt::format("cannot make the tap {} for {}", settings.tap, settings.name));
    throw abi::Error(error.code(),
                     error.what() + std::string("; it takes /dev/net/tun, "
                                                "CAP_NET_ADMIN and a name that is free"));
  };
  check(static_cast<bool>(file_));
  request.ifr_flags = static_cast<short>(IFF_TAP | IFF_NO_PI | IFF_TUN_EXCL);
  check(::ioctl(fd(), TUNSETIFF, &request) == 0);
  request.ifr_hwaddr = {.sa_family = ARPHRD_ETHER};
  std::ranges::copy(settings.mac.bytes, request.ifr_hwaddr.sa_data);
  check(::ioctl(fd(), SIOCSIFHWADDR, &request) == 0);
  const abi::Fd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  request.ifr_mtu = settings.mtu;
  check(::ioctl(socket.get(), SIOCSIFMTU, &request) == 0);
  request.ifr_flags = IFF_UP | IFF_BROADCAST | IFF_MULTICAST;
  check(::ioctl(socket.get(), SIOCSIFFLAGS, &request) == 0);
}

bool Tap::write(const wire::Headers& headers) const {
  wire::EthernetHeader ethernet = *headers.ethernet;
  ethernet.ether_type.set(headers.ether_type);
  const std::array<iovec, 2> parts{
      {{&ethernet, sizeof(ethernet)},
       {const_cast<uint8_t*>(headers.ether_payload.data()), headers.ether_payload.size()}}};
  return ::writev(fd(), parts.data(), parts.size()) > 0;
}

std::optional<wire::Bytes> Tap::read() {
  const ssize_t size = ::read(fd(), frame_.data(), frame_.size());
  is_gone_ = size < 0 && errno == EBADFD;
  if (size < static_cast<ssize_t>(sizeof(wire::EthernetHeader))) return std::nullopt;
  return wire::Bytes(frame_).first(std::min<size_t>(size, frame_.size()));
}

}  // namespace urnic::dataplane
