#include "ctrl/interface_watcher.h"

#include <linux/rtnetlink.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "config/host_interface.h"

namespace urnic::ctrl {

InterfaceWatcher::InterfaceWatcher(dataplane::Dataplane& dataplane)
    : control_(dataplane.control()) {
  for (const auto& device : dataplane.devices()) {
    const config::DeviceSettings& settings = device->settings();
    if (!settings.tap.empty()) config::add_host_addresses(settings.tap, settings.addresses);
    if (!settings.shared_interface().empty()) devices_.push_back(device.get());
  }
  if (devices_.empty()) return;

  const char* what = "cannot watch the kernel's interfaces";
  netlink_ =
      abi::Fd(abi::checked(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), what));
  const sockaddr_nl address{.nl_family = AF_NETLINK,
                            .nl_groups = RTMGRP_LINK | RTMGRP_NEIGH | RTMGRP_IPV4_IFADDR |
                                         RTMGRP_IPV6_IFADDR | RTMGRP_IPV4_ROUTE |
                                         RTMGRP_IPV6_ROUTE};
  abi::checked(::bind(netlink_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
               what);
  stop_ = abi::Fd(abi::checked(::eventfd(0, EFD_CLOEXEC), what));
  for (dataplane::Device* device : devices_) update(*device);
  thread_ = std::jthread([this] { watch(); });
}

InterfaceWatcher::~InterfaceWatcher() {
  if (stop_) ::eventfd_write(stop_.get(), 1);
}

void InterfaceWatcher::watch() {
  // One change comes as many messages, and a busy machine makes them without end.
  constexpr auto kRest = std::chrono::milliseconds(10);
  for (;;) {
    std::array<pollfd, 2> watched{{{stop_.get(), POLLIN}, {netlink_.get(), POLLIN}}};
    ::poll(watched.data(), watched.size(), -1);
    if (watched[0].revents != 0) return;
    if (!take_news()) continue;
    for (dataplane::Device* device : devices_) update(*device);
    std::this_thread::sleep_for(kRest);
  }
}

/// Empties the socket. False if all it told of was the kernel's own ARP and NDP.
bool InterfaceWatcher::take_news() {
  bool matters = false;
  struct {
    nlmsghdr header;
    ndmsg neighbour;
  } message{};
  while (::recv(netlink_.get(), &message, sizeof(message), MSG_DONTWAIT) > 0) {
    matters |= message.header.nlmsg_type != RTM_NEWNEIGH ||
               message.neighbour.ndm_state == NUD_PERMANENT ||
               message.neighbour.ndm_state == NUD_FAILED;
  }
  return matters || errno == ENOBUFS;
}

void InterfaceWatcher::update(dataplane::Device& device) {
  config::DeviceSettings current = device.settings();
  config::HostInterface host{.mtu = current.mtu};
  try {
    host = config::read_host_interface(current.shared_interface());
  } catch (const abi::Error& error) {
    spdlog::warn("{}: {}", current.name, error.what());
    if (error.code() != ENODEV) return;
  }
  current.addresses = config::addresses_beside(host, current);
  current.mtu = std::min<unsigned>(host.mtu, current.mtu);
  if (!current.vlan || !current.tap.empty()) {
    current.routes.insert(current.routes.end(), host.routes.begin(), host.routes.end());
    current.neighbours.insert(current.neighbours.end(), host.neighbours.begin(),
                              host.neighbours.end());
  }
  control_.call([&] { device.reconfigure(current); });
}

}  // namespace urnic::ctrl
