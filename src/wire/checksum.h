// The Internet checksum of IPv4, ICMP, UDP and TCP.
#pragma once

#include <cstdint>

#include "wire/address.h"
#include "wire/bytes.h"

namespace urnic::wire {

class Checksum {
 public:
  /// Only the last range may have an odd length.
  Checksum& add(Bytes bytes) {
#pragma GCC unroll 5
    while (bytes.size() >= sizeof(Be32)) sum_ += take<Be32>(bytes)->get();
    if (const auto* half = take<Be16>(bytes)) sum_ += half->get();
    if (!bytes.empty()) sum_ += uint32_t{bytes[0]} << 8;
    return *this;
  }

  Checksum& add_pseudo_header(const IpAddress& source, const IpAddress& destination,
                              uint8_t protocol, size_t length);
  /// The value for the checksum field. Over data that holds a right checksum it is zero.
  [[nodiscard]] uint16_t finish() const {
    // Adding a word to itself with its halves swapped leaves their end-around sum in the upper one.
    const auto half = static_cast<uint32_t>((sum_ + std::rotl(sum_, 32)) >> 32);
    return static_cast<uint16_t>(~((half + std::rotl(half, 16)) >> 16));
  }

 private:
  uint64_t sum_ = 0;
};

/// For ICMP and IGMP, and for ICMPv6, which alone covers the addresses.
uint16_t icmp_checksum(const IpAddress& source, const IpAddress& destination, Bytes message);

}  // namespace urnic::wire
