// The traffic that both vxlan_rate and udp_rate receive: 64-byte frames in VXLAN, from many flows.
#pragma once

#include <arpa/inet.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

namespace bench {

inline constexpr uint32_t kRules = 1000;
inline constexpr uint32_t kFlows = 8 * kRules;
inline constexpr uint32_t kPortsPerVni = 4;
inline constexpr uint32_t kFirstVni = 100;
inline constexpr uint16_t kFirstPort = 5000;
inline constexpr uint32_t kBatch = 64;

constexpr uint32_t vni_of(uint32_t rule) { return kFirstVni + rule / kPortsPerVni; }
constexpr uint16_t port_of(uint32_t rule) { return kFirstPort + rule % kPortsPerVni; }

struct [[gnu::packed]] UdpHeaders {
  ether_header eth;
  iphdr ip;
  udphdr udp;
};

/// What a UDP socket sees of a frame.
struct [[gnu::packed]] VxlanPayload {
  uint32_t flags;
  uint32_t vni;
  UdpHeaders inner;
  uint8_t data[ETH_ZLEN - sizeof(UdpHeaders)];

  [[nodiscard]] uint32_t rule() const {
    return ((ntohl(vni) >> 8) - kFirstVni) * kPortsPerVni + ntohs(inner.udp.dest) - kFirstPort;
  }
};

inline UdpHeaders udp_headers(uint16_t source_port, uint16_t port, size_t frame_bytes) {
  iphdr ip{};
  ip.version = 4;
  ip.ihl = sizeof(ip) / 4;
  ip.tot_len = htons(frame_bytes - ETH_HLEN);
  ip.ttl = 64;
  ip.protocol = IPPROTO_UDP;
  ip.saddr = inet_addr("192.0.2.1");
  ip.daddr = inet_addr("192.0.2.2");
  std::array<uint16_t, sizeof(ip) / 2> words{};
  std::memcpy(words.data(), &ip, sizeof(ip));
  uint32_t sum = 0;
  for (const uint16_t word : words) sum += word;
  ip.check = ~(sum % 0xffff);

  UdpHeaders headers{.eth = {{2, 0, 0, 0, 0, 2}, {2, 0, 0, 0, 0, 1}, htons(ETHERTYPE_IP)},
                     .ip = ip};
  headers.udp.source = htons(source_port);
  headers.udp.dest = htons(port);
  headers.udp.len = htons(frame_bytes - ETH_HLEN - sizeof(ip));
  return headers;
}

/// One payload of each flow, shuffled, so that no frame says anything about the next.
inline std::vector<VxlanPayload> vxlan_flows() {
  std::vector<VxlanPayload> flows;
  for (uint32_t flow = 0; flow < kFlows; ++flow) {
    const uint32_t rule = flow % kRules;
    flows.push_back({.flags = htonl(0x08000000),
                     .vni = htonl(vni_of(rule) << 8),
                     .inner = udp_headers(49152 + flow, port_of(rule), ETH_ZLEN)});
  }
  std::shuffle(flows.begin(), flows.end(), std::mt19937());
  return flows;
}

}  // namespace bench
