// The way from a connected queue pair to its peer, in the form in which each packet needs it.
#pragma once

#include <bit>

#include "wire/opcode.h"
#include "wire/packet.h"
#include "wire/route.h"

namespace urnic::transport {

struct Path {
  [[nodiscard]] uint8_t opcode(wire::Code code) const { return wire::make_opcode(service, code); }
  /// An empty message takes one packet too.
  [[nodiscard]] uint32_t packets_for(uint32_t bytes) const {
    return bytes == 0 ? 1 : ((bytes - 1) >> std::countr_zero(mtu_bytes)) + 1;
  }
  [[nodiscard]] bool is_from_peer(const wire::RocePacket& packet) const {
    return packet.source() == peer_address && packet.destination() == own_address;
  }

  wire::Service service;
  uint32_t mtu_bytes = 0;
  wire::Qpn peer_number{};
  wire::IpAddress own_address{};
  wire::IpAddress peer_address{};
  wire::RoceRoute route;
};

}  // namespace urnic::transport
