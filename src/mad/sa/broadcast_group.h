// What every path and every new multicast group of a port starts from.
#pragma once

#include <cstdint>
#include <utility>

namespace urnic::mad {

/// Gb/s, and ibv_rate.
inline constexpr std::pair<double, uint8_t> kRates[] = {
    {2.5, 2},  {5, 5},    {10, 3},   {14, 11},  {20, 6},   {25, 15},  {28, 19},  {30, 4},
    {40, 7},   {50, 20},  {56, 12},  {60, 8},   {80, 9},   {100, 16}, {112, 13}, {120, 10},
    {168, 14}, {200, 17}, {300, 18}, {400, 21}, {600, 22}, {800, 23}, {1200, 24}};

struct BroadcastGroup {
  uint8_t service_level = 0;
  uint32_t flow_label = 0;
  uint8_t hop_limit = 64;
  uint8_t traffic_class = 0;
  uint8_t mtu = 5;               ///< ibv_mtu; a port lowers it to what it can carry
  uint8_t rate = 15;             ///< ibv_rate: 25 Gb/s
  uint8_t packet_lifetime = 16;  ///< a timeout code
};

}  // namespace urnic::mad
