// A link's rate in InfiniBand's terms, which are a number of lanes and the speed of each.
#pragma once

#include <cstdint>
#include <string>

namespace urnic::ctrl {

struct LinkSpeed {
  uint8_t width;     ///< as in ibv_port_attr::active_width
  uint8_t speed;     ///< as in ibv_port_attr::active_speed
  std::string text;  ///< as in the file `rate` of sysfs
};

LinkSpeed nearest_link_speed(double rate_gbps);

}  // namespace urnic::ctrl
