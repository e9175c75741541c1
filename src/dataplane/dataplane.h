// The whole data plane, running from construction to destruction. Its folders, from the bottom up:
//
//   dpdk      DPDK's environment, buffers, rings and RCU
//   lcore     the polling threads, their doorbells, and the rings between them
//   links     ports, the built-in switch and VXLAN segments
//   netstack  ARP, NDP, ping, IGMP, MLD, QP1 and taps
//   control   the thread that runs those, and its queues to the lcores
//   capture   the buffers of `urnic capture`
//   pipeline  the path of a frame through one lcore
//   fabric    the modelled fabric, which runs its devices' lanes in fabric time
//   memory    how the daemon reaches programs' memory
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "dataplane/device.h"
#include "dataplane/dpdk/eal.h"
#include "dataplane/fabric/fabric_task.h"
#include "dataplane/links/switch.h"
#include "dataplane/telemetry.h"

namespace urnic::dataplane {

class Dataplane {
 public:
  /// Throws abi::Error.
  explicit Dataplane(const config::Settings& settings);

  /// The list never changes.
  [[nodiscard]] const std::vector<std::unique_ptr<Device>>& devices() const {
    return devices_.list;
  }
  ControlThread& control() { return threads_.control; }
  Lcores& lcores() { return threads_.lcores; }
  /// Null if the daemon has no fabric.
  FabricControl* fabric() { return fabric_.get(); }

 private:
  /// They are taken down after the threads have stopped. An overlay refers to an earlier device, so
  /// the last goes first.
  struct Devices {
    Threads& threads;
    std::vector<std::unique_ptr<Device>> list;
    std::deque<HandoverReceiver> receivers;

    ~Devices();
  };

  std::unique_ptr<Link> open_link(config::DeviceSettings& settings, const Mempool& pool,
                                  unsigned packet_rings_left);
  void start_lcore(unsigned index);

  Eal eal_;
  std::list<Mempool> pools_;
  Threads threads_;
  Switch switch_;
  std::unique_ptr<FabricTask> fabric_;
  Devices devices_{threads_};
  std::optional<Telemetry> telemetry_;
};

}  // namespace urnic::dataplane
