// Ethernet's eight priorities, and the frames that pause them (IEEE 802.1Qbb).
#pragma once

#include <array>
#include <cstdint>

#include "wire/packet.h"

namespace urnic::wire {

inline constexpr unsigned kPriorities = 8;

/// Bit N stands for priority N.
using PrioritySet = uint8_t;
inline constexpr PrioritySet kAllPriorities = 0xff;

constexpr PrioritySet set_of(unsigned priority) { return 1U << priority; }

/// The field from which a port takes a frame's priority.
enum class Trust : uint8_t {
  kDscp,  ///< the top three bits of the DSCP, or the PCP if the frame is not IP
  kPcp,   ///< the VLAN tag's priority, or 0 if there is no tag
};

inline uint8_t priority_of(const Headers& headers, Trust trust) {
  if (trust == Trust::kDscp && headers.is_ip()) return headers.traffic_class() >> 5;
  return headers.vlan != nullptr ? headers.vlan->control.get() >> 13 : 0;
}

inline constexpr uint16_t kEtherTypeMacControl = 0x8808;
inline constexpr MacAddress kPauseDestination{{0x01, 0x80, 0xc2, 0x00, 0x00, 0x01}};

/// What follows the Ethernet header of a PFC frame.
struct PriorityPause {
  static constexpr uint16_t kOpcode = 0x0101;
  static constexpr unsigned kQuantumBytes = 64;

  Be16 opcode;
  Be16 priorities;  ///< those whose time below counts
  /// How long to pause, in the time that the link takes for a quantum. Zero ends a pause.
  std::array<Be16, kPriorities> quanta;
};
static_assert(sizeof(PriorityPause) == 20);

}  // namespace urnic::wire
