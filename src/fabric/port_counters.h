// What each port of a fabric counts. Bytes are those of the frames, without the preamble, the frame
// check sequence and the gap. Pause frames are counted only as such.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace urnic::fabric {

struct PortCounters {
  uint64_t tx_packets = 0;
  uint64_t tx_bytes = 0;
  uint64_t tx_busy_ns = 0;  ///< how long the port has been sending
  uint64_t rx_packets = 0;
  uint64_t rx_bytes = 0;
  uint64_t ecn_marked = 0;       ///< as they left the port's queues
  uint64_t tx_pause_frames = 0;  ///< those that begin or renew a pause
  uint64_t rx_pause_frames = 0;  ///< likewise
  uint64_t paused_ns = 0;        ///< how long its peer has paused at least one of its priorities
  // Frames that were to leave by this port.
  uint64_t drop_buffer_full = 0;
  uint64_t drop_link_down = 0;
  uint64_t drop_by_fault = 0;
  /// Frames that arrived on this port, for an address to which the switch had no path.
  uint64_t drop_no_route = 0;

  [[nodiscard]] uint64_t drops() const {
    return drop_buffer_full + drop_link_down + drop_by_fault + drop_no_route;
  }
};

using PortCounter = uint64_t PortCounters::*;

struct PortCounterName {
  std::string_view name;
  PortCounter counter;
};

inline constexpr auto kPortCounters = std::to_array<PortCounterName>({
    {"tx_packets", &PortCounters::tx_packets},
    {"tx_bytes", &PortCounters::tx_bytes},
    {"tx_busy_ns", &PortCounters::tx_busy_ns},
    {"rx_packets", &PortCounters::rx_packets},
    {"rx_bytes", &PortCounters::rx_bytes},
    {"ecn_marked", &PortCounters::ecn_marked},
    {"tx_pause_frames", &PortCounters::tx_pause_frames},
    {"rx_pause_frames", &PortCounters::rx_pause_frames},
    {"paused_ns", &PortCounters::paused_ns},
    {"drop_buffer_full", &PortCounters::drop_buffer_full},
    {"drop_link_down", &PortCounters::drop_link_down},
    {"drop_by_fault", &PortCounters::drop_by_fault},
    {"drop_no_route", &PortCounters::drop_no_route},
});
static_assert(kPortCounters.size() * sizeof(uint64_t) == sizeof(PortCounters));

}  // namespace urnic::fabric
