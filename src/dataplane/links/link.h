// Where a device's frames come from and go to: a DPDK port, the switch, the modelled fabric or a
// VXLAN segment. Every lcore can send on a link, and those for which it has a receive queue take
// frames from it.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "dataplane/lcore/task.h"
#include "dataplane/links/frame_queue.h"
#include "transport/device_tables.h"
#include "transport/timeouts.h"
#include "wire/priority.h"

namespace urnic::dataplane {

/// The lcores that are to use a link.
struct LinkUsers {
  unsigned lcores = 1;
  unsigned first = 0;  ///< the one to receive, if the link has only one queue
};

/// A device's receiving side on one lcore.
class LinkReader {
 public:
  virtual ~LinkReader() = default;
  /// Takes and delivers the frames that wait on its link, as far as it has room for them.
  virtual void read_link(transport::Time now) = 0;
};

class Link {
 public:
  struct ReceiveQueue {
    unsigned lcore = 0;
    std::vector<int> wake_fds;           ///< these become readable when frames arrive
    bool must_be_polled = false;         ///< frames can come with nothing to announce them
    const FrameQueue* frames = nullptr;  ///< where they wait, if that is in this lcore's memory
  };

  /// Fixed once the link is open.
  struct Traits {
    std::string driver;
    std::vector<ReceiveQueue> queues;
    bool is_lossless = false;  ///< it takes every frame in the end, and pauses its senders
    bool is_in_memory =
        false;  ///< only this lcore's own work adds to a receive queue during a pass
    bool fills_checksums = false;
    bool takes_unfinished_frames = false;       ///< as links/unfinished_frame.h describes them
    uint16_t min_frame_bytes = 0;               ///< shorter frames must be padded for it
    unsigned interface_index = 0;               ///< the kernel's
    uint16_t burst_frames = kBurst;             ///< the most to build for it at once
    std::optional<wire::Trust> modelled_trust;  ///< as for transport::Engine::Setup::modelled_link

    /// Null if that lcore has none.
    [[nodiscard]] const ReceiveQueue* queue_of(unsigned lcore) const {
      const auto found = std::ranges::find(queues, lcore, &ReceiveQueue::lcore);
      return found != queues.end() ? &*found : nullptr;
    }
  };

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  [[nodiscard]] const Traits& traits() const { return traits_; }

  /// Before the lcores start. A link that can will give each RoCE packet to the lcore of its QP.
  virtual void steer_by(const transport::DeviceTables& /*tables*/) {}
  /// Before the lcores start. It is for deliver().
  virtual void set_reader(unsigned /*lcore*/, LinkReader& /*reader*/) {}

  // For the lcore that is named. None of them waits for the link.
  /// Returns how many of `frames` it filled in. Requires that the lcore has a receive queue.
  virtual unsigned receive(unsigned lcore, std::span<rte_mbuf*> frames) = 0;
  /// Returns how many of `frames` it took over.
  virtual unsigned send(unsigned lcore, std::span<rte_mbuf*> frames) = 0;
  /// Follows send(). A link that joins devices has those on this lcore read what was sent to them.
  /// Afterwards, no frame in the link has a lent payload.
  virtual void deliver(unsigned /*lcore*/, transport::Time /*now*/) {}
  /// Of the frames that are in the link.
  virtual void copy_lent_payloads(unsigned /*lcore*/) {}
  /// The clock of the device that has this link.
  [[nodiscard]] virtual Time read_clock() const { return dataplane::read_clock(); }

  // These are called under the control lock, so they must not wait for hardware.
  [[nodiscard]] virtual bool is_up() = 0;
  /// Frames lost before an lcore saw them, since the last call.
  virtual uint64_t take_missed() { return 0; }

 protected:
  void give_each_lcore_a_queue(unsigned lcores) {
    for (unsigned lcore = 0; lcore < lcores; ++lcore) traits_.queues.push_back({lcore});
  }

  Traits traits_;
};

}  // namespace urnic::dataplane
