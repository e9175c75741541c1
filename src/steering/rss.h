// Receive-side scaling: the Toeplitz hash of a packet's addresses and ports.
#pragma once

#include <array>
#include <cstdint>

#include "wire/packet.h"

namespace urnic::steering {

class RssHash {
 public:
  static constexpr size_t kKeyBytes = 40;

  /// `fields` is a set of ibv_rx_hash_fields. Throws RuleError if the key is not kKeyBytes long,
  /// or the set mixes IPv4 with IPv6 or TCP with UDP, or has a field that cannot be hashed.
  RssHash(wire::Bytes key, uint64_t fields);

  /// Hashes those of the fields that the packet has, so a fragment goes by its addresses alone and
  /// a packet with none of them gives 0.
  [[nodiscard]] uint32_t operator()(const wire::Packet& packet) const;

 private:
  /// The key's first 32 bits are the window for the input's first bit.
  static constexpr size_t kMaxInputBytes = kKeyBytes - sizeof(uint32_t);

  /// What each value of each half byte of input adds to the hash.
  std::array<std::array<uint32_t, 16>, 2 * kMaxInputBytes> nibble_hashes_{};
  uint64_t fields_;
};

}  // namespace urnic::steering
