// The packets that a device answers itself. An lcore only tells them from all other frames, with
// these functions, and leaves the answering to the control thread.
#pragma once

#include <net/if_arp.h>

#include <optional>
#include <span>

#include "transport/diagnostics/counters.h"
#include "wire/packet.h"

namespace urnic::dataplane {

struct ArpPacket {
  struct Format {
    wire::Be16 hardware{ARPHRD_ETHER};
    wire::Be16 protocol{wire::kEtherTypeIpv4};
    uint8_t hardware_bytes = sizeof(wire::MacAddress);
    uint8_t protocol_bytes = sizeof(wire::Ipv4Bytes);

    bool operator==(const Format&) const = default;
  };

  Format format;
  wire::Be16 operation;
  wire::MacAddress sender_mac;
  wire::Ipv4Bytes sender;
  wire::MacAddress target_mac;
  wire::Ipv4Bytes target;
};
static_assert(sizeof(ArpPacket) == 28);

struct IcmpHeader {
  uint8_t type;
  uint8_t code;
  wire::Be16 checksum;
};

/// What follows the ICMP header of a neighbour solicitation or advertisement.
struct Discovery {
  static constexpr uint32_t kSolicited = 1U << 30;
  static constexpr uint32_t kOverride = 1U << 29;
  /// Proves that the packet has not passed a router.
  static constexpr uint8_t kHopLimit = 255;

  wire::Be32 flags;
  wire::IpAddress target;
};

/// Other options start the same way, and are as many of these long as they say.
struct LinkAddressOption {
  uint8_t type;
  uint8_t units;
  wire::MacAddress mac;
};

enum class HostPacket : uint8_t {
  kOther,
  kBadChecksum,  ///< of ICMP
  kArp,
  kEchoRequest,
  kDiscovery,
  kGroupQuery,  ///< of IGMP or MLD
  kMad,         ///< which only mad_defect() tells
};

/// Takes a sound frame that is not RoCE. `answered` has the addresses whose pings are answered.
HostPacket classify_for_host(const wire::Headers& headers,
                             std::span<const wire::IpAddress> answered, uint16_t ethernet_mtu);

/// Why QP1 drops a packet whose ICRC is right, if it does.
std::optional<transport::Counter> mad_defect(const wire::RocePacket& packet);

}  // namespace urnic::dataplane
