#include "ctrl/link_speed.h"

#include <fmt/format.h>

#include <cmath>
#include <string_view>

namespace urnic::ctrl {
namespace {

struct LaneCount {
  uint8_t code;
  unsigned lanes;
};

struct LaneSpeed {
  uint8_t code;
  double gbps;
  std::string_view name;
};

/// Of two ways to make one rate, the first is taken. So the widths that every program knows lead.
constexpr LaneCount kLaneCounts[] = {{2, 4}, {1, 1}, {4, 8}, {8, 12}, {16, 2}};
constexpr LaneSpeed kLaneSpeeds[] = {{128, 100, "NDR"}, {64, 50, "HDR"}, {32, 25, "EDR"},
                                     {16, 14, "FDR"},   {4, 10, "QDR"},  {2, 5, "DDR"},
                                     {1, 2.5, "SDR"}};

}  // namespace

LinkSpeed nearest_link_speed(double rate_gbps) {
  LinkSpeed nearest{};
  double least_error = INFINITY;
  for (const LaneCount& count : kLaneCounts) {
    for (const LaneSpeed& lane : kLaneSpeeds) {
      const double gbps = count.lanes * lane.gbps;
      const double error = std::abs(gbps - rate_gbps);
      // A NIC of 10 Gb/s has one lane, and not four of the slowest.
      const bool is_outdated = count.lanes > 1 && lane.code == 1;
      if (error >= least_error || is_outdated) continue;
      least_error = error;
      nearest = {count.code, lane.code,
                 fmt::format("{} Gb/sec ({}X {})", gbps, count.lanes, lane.name)};
    }
  }
  return nearest;
}

}  // namespace urnic::ctrl
