#include "steering/rss.h"

#include <fmt/format.h>
#include <infiniband/verbs.h>

#include <cerrno>

#include "steering/rule.h"

namespace urnic::steering {
namespace {

constexpr uint64_t kIpv4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4;
constexpr uint64_t kIpv6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6;
constexpr uint64_t kTcp = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP;
constexpr uint64_t kUdp = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP;

void check_fields(uint64_t fields) {
  const uint64_t unknown = fields & ~(kIpv4 | kIpv6 | kTcp | kUdp | IBV_RX_HASH_INNER);
  if (unknown != 0) {
    throw RuleError(EOPNOTSUPP, fmt::format("RSS fields {:#x} cannot be hashed", unknown));
  }
  const auto has = [&](uint64_t group) { return (fields & group) != 0; };
  if ((has(kIpv4) && has(kIpv6)) || (has(kTcp) && has(kUdp))) {
    throw RuleError(EINVAL, fmt::format("RSS fields {:#x} mix IPv4 with IPv6 or TCP with UDP; use "
                                        "a queue pair for each",
                                        fields));
  }
}

/// The 32 bits of the key that start at `bit`.
uint32_t window(wire::Bytes key, size_t bit) {
  const auto* five_bytes = reinterpret_cast<const wire::BigEndian<uint64_t, 5>*>(&key[bit / 8]);
  return five_bytes->get() >> (8 - bit % 8);
}

}  // namespace

RssHash::RssHash(wire::Bytes key, uint64_t fields) : fields_(fields) {
  if (key.size() != kKeyBytes) {
    throw RuleError(EINVAL,
                    fmt::format("the RSS key has {} bytes; expected {}", key.size(), kKeyBytes));
  }
  check_fields(fields);
  for (size_t bit = 0; bit < 8 * kMaxInputBytes; ++bit) {
    for (unsigned nibble = 0; nibble < 16; ++nibble) {
      if ((nibble & 8U >> bit % 4) != 0) nibble_hashes_[bit / 4][nibble] ^= window(key, bit);
    }
  }
}

uint32_t RssHash::operator()(const wire::Packet& packet) const {
  uint32_t hash = 0;
  size_t position = 0;
  const auto feed = [&](uint64_t field, const auto& value) {
    if ((fields_ & field) == 0) return;
    for (const uint8_t byte : wire::bytes_of(value)) {
      hash ^= nibble_hashes_[position][byte >> 4] ^ nibble_hashes_[position + 1][byte & 0xf];
      position += 2;
    }
  };
  const wire::Headers& headers = (fields_ & IBV_RX_HASH_INNER) != 0 ? packet.inner : packet.outer;
  if (headers.ipv4 != nullptr) {
    feed(IBV_RX_HASH_SRC_IPV4, headers.ipv4->source);
    feed(IBV_RX_HASH_DST_IPV4, headers.ipv4->destination);
  } else if (headers.ipv6 != nullptr) {
    feed(IBV_RX_HASH_SRC_IPV6, headers.ipv6->source);
    feed(IBV_RX_HASH_DST_IPV6, headers.ipv6->destination);
  }
  if (headers.tcp != nullptr) {
    feed(IBV_RX_HASH_SRC_PORT_TCP, headers.tcp->source_port);
    feed(IBV_RX_HASH_DST_PORT_TCP, headers.tcp->destination_port);
  } else if (headers.udp != nullptr) {
    feed(IBV_RX_HASH_SRC_PORT_UDP, headers.udp->source_port);
    feed(IBV_RX_HASH_DST_PORT_UDP, headers.udp->destination_port);
  }
  return hash;
}

}  // namespace urnic::steering
