#include "wire/icrc.h"

#include <endian.h>

#include "wire/crc32.h"
#include "wire/net_headers.h"
#include "wire/roce_headers.h"

namespace urnic::wire {
namespace {

/// The CRC of the eight bytes of ones that stand for InfiniBand's local route header.
constexpr uint32_t kAfterLocalRoute = 0x2144df1c;

template <typename IpHeader>
constexpr CrcMask mask_with(std::initializer_list<size_t> ip_offsets) {
  constexpr size_t kUdpChecksum = sizeof(IpHeader) + offsetof(UdpHeader, checksum);
  CrcMask mask{};
  for (const size_t offset : ip_offsets) mask.bytes[offset] = 0xff;
  mask.bytes[kUdpChecksum] = mask.bytes[kUdpChecksum + 1] = 0xff;
  mask.bytes[sizeof(IpHeader) + sizeof(UdpHeader) + offsetof(Bth, congestion)] = 0xff;
  return mask;
}

constexpr CrcMask kIpv4Mask =
    mask_with<Ipv4Header>({offsetof(Ipv4Header, tos), offsetof(Ipv4Header, ttl),
                           offsetof(Ipv4Header, checksum), offsetof(Ipv4Header, checksum) + 1});

constexpr CrcMask kIpv6Mask = [] {
  // The mask covers all of the first word but the version.
  CrcMask mask = mask_with<Ipv6Header>({1, 2, 3, offsetof(Ipv6Header, hop_limit)});
  mask.bytes[0] = 0x0f;
  return mask;
}();

uint32_t crc_of_front(Bytes front, const uint8_t* next = nullptr) {
  return masked_crc32(kAfterLocalRoute, front, front[0] >> 4 == 6 ? kIpv6Mask : kIpv4Mask, next);
}

}  // namespace

uint32_t compute_icrc(Bytes datagram, const uint8_t* next) {
  return crc_of_front(datagram.first(datagram.size() - kIcrcBytes), next);
}

// Unlike every other field, the ICRC goes least significant byte first.

bool icrc_is_valid(Bytes datagram, const uint8_t* next) {
  const uint32_t expected = htole32(compute_icrc(datagram, next));
  return std::memcmp(datagram.last(kIcrcBytes).data(), &expected, kIcrcBytes) == 0;
}

void write_icrc(MutableBytes datagram) {
  const uint32_t icrc = htole32(compute_icrc(datagram));
  std::memcpy(datagram.last(kIcrcBytes).data(), &icrc, kIcrcBytes);
}

void copy_payload_and_write_icrc(MutableBytes datagram, uint8_t* payload, Bytes source,
                                 const uint8_t* next) {
  const MutableBytes field = datagram.last(kIcrcBytes);
  uint32_t icrc = copy_and_crc32(crc_of_front({datagram.data(), payload}), payload, source, next);
  if (const Bytes pad{payload + source.size(), field.data()}; !pad.empty()) {
    icrc = masked_crc32(icrc, pad, {}, nullptr);
  }
  icrc = htole32(icrc);
  std::memcpy(field.data(), &icrc, kIcrcBytes);
}

}  // namespace urnic::wire
