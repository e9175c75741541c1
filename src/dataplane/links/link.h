// Where a device's frames come from and go to: a DPDK port, the switch, or a VXLAN segment.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "dataplane/dpdk/eal.h"
#include "transport/timeouts.h"

namespace urnic::dataplane {

/// The most frames handled at a time.
inline constexpr uint16_t kBurst = 64;

class Link {
 public:
  /// Fixed once the link is open.
  struct Traits {
    std::string driver;
    std::vector<int> wake_fds;    ///< these become readable when frames arrive
    bool must_be_polled = false;  ///< frames arrive with nothing to announce them
    bool is_lossless = false;     ///< it takes every frame in the end
    bool fills_checksums = false;
    uint16_t min_frame_bytes = 0;  ///< shorter frames must be padded for it
    unsigned interface_index = 0;  ///< the kernel's
  };

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  [[nodiscard]] const Traits& traits() const { return traits_; }

  /// Returns how many of `frames` it filled in.
  virtual unsigned receive(std::span<rte_mbuf*> frames) = 0;
  /// Returns how many of `frames` it took over.
  virtual unsigned send(std::span<rte_mbuf*> frames) = 0;
  /// Like take_missed(), it is called on an lcore and must not wait for hardware.
  [[nodiscard]] virtual bool is_up() = 0;
  /// Frames lost before the loop saw them, since the last call.
  virtual uint64_t take_missed() { return 0; }
  /// Called a few times a second, unless the link is lossless.
  virtual void maintain(transport::Time /*now*/) {}

 protected:
  Traits traits_;
};

}  // namespace urnic::dataplane
