// What the data plane is started with. The control plane has checked every value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fabric/topology.h"
#include "mad/sa/broadcast_group.h"
#include "transport/congestion/congestion_settings.h"
#include "wire/address.h"

namespace urnic::config {

inline constexpr uint16_t kMinEthernetMtu = 576;
inline constexpr uint16_t kMaxEthernetMtu = 9216;
inline constexpr size_t kMaxDevices = 64;
inline constexpr unsigned kMaxLcores = 32;
/// The GID table has one more entry, for the link-local address.
inline constexpr size_t kMaxAddresses = 31;

struct Address {
  wire::IpAddress ip;
  uint8_t prefix_length;  ///< in the address's own family: at most 32 for IPv4
  /// The interface has this address too, so the kernel answers ARP, NDP and ping for it.
  bool shared_with_kernel = false;

  /// The prefix length among all 128 bits.
  [[nodiscard]] unsigned prefix_bits() const { return prefix_length + (ip.is_ipv4() ? 96 : 0); }
  [[nodiscard]] bool covers(const wire::IpAddress& other) const {
    return ip.is_ipv4() == other.is_ipv4() && ip.common_bits(other) >= prefix_bits();
  }
};

struct Route {
  Address network;
  std::optional<wire::IpAddress> gateway;  ///< nothing if the network is on the link
};

struct StaticNeighbour {
  wire::IpAddress address;
  wire::MacAddress mac;
};

/// A VXLAN segment, and the device through which it is reached.
struct Overlay {
  std::string underlay;  ///< an earlier device
  uint32_t vni = 0;
  /// The endpoints that get broadcasts, and frames for a MAC that has not been seen.
  std::vector<wire::IpAddress> remotes;

  /// What encapsulation takes from the underlay's MTU, the inner Ethernet header included.
  [[nodiscard]] uint16_t overhead() const { return remotes.front().is_ipv4() ? 50 : 70; }
};

struct DeviceSettings {
  std::string name;
  std::string verbs_name;  ///< empty if programs use `name`, as operators do
  // A device with none of these three is a port on the built-in switch.
  std::string interface;  ///< a kernel interface
  std::string dpdk;       ///< DPDK's device arguments
  std::optional<Overlay> overlay;

  // On a DPDK device, zero stands for the driver's.
  wire::MacAddress mac{};
  uint16_t mtu = 4200;

  std::optional<uint16_t> vlan;  ///< the id with which the device's own traffic is tagged
  uint8_t dscp = 0;              ///< for packets whose program sets none
  uint8_t priority = 0;          ///< in the VLAN tag, for service level 0
  /// In any order. The link-local address of `mac` is always GID 0, and is listed only to say
  /// that the kernel shares it.
  std::vector<Address> addresses;
  /// The addresses are those of the kernel's interface, and change with them.
  bool follows_addresses = false;
  std::vector<Route> routes;  ///< of two with the same prefix, the first counts
  std::vector<StaticNeighbour> neighbours;
  /// A kernel interface to make, which gets the traffic that is not RoCE.
  std::string tap;
  transport::CongestionSettings congestion;
  /// Whether its frames may go without their ICRC and payload while they stay in the daemon.
  bool offloads = true;
  /// A ConnectX-2's. perftest goes by this alone: it sends nothing inline to an unknown part,
  /// halves a ConnectX-3's MTU, and from release 25 needs mlx5's own interface of any later part.
  uint32_t part_id = 26448;
  /// The address of the subnet administrator, if there is one. The device that has it serves.
  std::optional<wire::IpAddress> administrator;
  mad::BroadcastGroup broadcast;
  /// The kernel interface that has the same addresses, if any does and it is not one of the above.
  std::string netdev;

  [[nodiscard]] const std::string& name_for_programs() const {
    return verbs_name.empty() ? name : verbs_name;
  }
  [[nodiscard]] bool is_on_switch() const { return interface.empty() && dpdk.empty() && !overlay; }
  [[nodiscard]] std::string describe_link() const {
    if (overlay) return "vxlan " + std::to_string(overlay->vni) + " over " + overlay->underlay;
    return !interface.empty() ? "interface " + interface : !dpdk.empty() ? "dpdk " + dpdk : "switch";
  }
  /// The interface whose addresses and routes the device shares, or empty.
  [[nodiscard]] const std::string& shared_interface() const {
    return interface.empty() ? tap : interface;
  }
};

/// Whether an lcore keeps polling when it runs out of work.
enum class PollMode : uint8_t {
  kAuto,    ///< briefly, and only while there is a core to spare
  kAlways,  ///< it never sleeps
  kNever,   ///< it sleeps at once
};

enum class HugePages : uint8_t {
  kAuto,  ///< for DPDK devices, if enough are free
  kAlways,
  kNever,
};

/// How registered memory is reached.
enum class DmaMode : uint8_t {
  kCopy,    ///< by system calls
  kMapped,  ///< by loads and stores, where the program can share its pages
};

struct Settings {
  std::vector<DeviceSettings> devices;
  /// If there is one, it takes the built-in switch's place. Its NICs are then exactly the devices
  /// that are on the switch, by name, and there is one lcore.
  std::optional<fabric::Topology> fabric;
  PollMode poll = PollMode::kAuto;
  DmaMode dma = DmaMode::kMapped;
  unsigned lcores = 1;
  std::vector<unsigned> cpus;  ///< where each lcore is pinned; if empty, the kernel places them
  HugePages huge_pages = HugePages::kAuto;
  std::string telemetry;  ///< the file prefix of DPDK's telemetry socket; empty for no socket
};

}  // namespace urnic::config
